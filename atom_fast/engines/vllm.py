"""vLLM: `--logits-processors atom_fast.engines.vllm:Processor`.

The processor draws a token, and leaves vLLM no other to pick. But a processor is not told the
vocabulary when it checks a request, runs after vLLM's own penalties, cannot end a request, and
never hears of a beam search. So this module also wraps some of vLLM's methods, which pass other
requests through.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from atom_fast.engines._hooks import find, refuse, require
from atom_fast.engines._jobs import KEY, Rows, new_job
from atom_fast.sampling import cause_of

_ENGINE, _SAMPLE = "vllm.v1.engine", "vllm.v1.worker.gpu.sample"
_Base = find(f"{_SAMPLE}.logits_processor.LogitsProcessor", "add_request", "apply_staged_writes")
_ERROR = find(f"{_ENGINE}.FinishReason.ERROR")
_RequestError = find("vllm.outputs.RequestError")
_Refusal = find("vllm.exceptions.VLLMValidationError")
_envs = find("vllm.envs", "VLLM_RAISE_ON_LOGIT_NANS", "VLLM_USE_RUST_FRONTEND")
find(f"{_ENGINE}.EngineCoreOutput", "num_nans_in_logits", "error")

# The fields that we take over, each with the value at which vLLM leaves it alone. Its masks may
# stay: allowed_token_ids, min_tokens and structured outputs give the same before us as within.
_TAKEN = {
    **{"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0},
    **{"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    **dict.fromkeys(("logit_bias", "thinking_token_budget", "seed")),
}
_CAN_ASK_FOR_BEAMS = (
    "openai.chat_completion.protocol.ChatCompletionRequest",
    "openai.completion.protocol.CompletionRequest",
    "speech_to_text.transcription.protocol.TranscriptionRequest",
    "speech_to_text.translation.protocol.TranslationRequest",
)


class Processor(_Base):  # type: ignore[misc, valid-type]
    """Draws for the requests that have `atom_fast` among their extra arguments."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        refuse({"vLLM's Rust front end": _envs.VLLM_USE_RUST_FRONTEND is not False})
        require("vllm", req_states, "all_token_ids", "prompt_len", "prefill_len")
        _wrap(f"{_SAMPLE}.sampler.Sampler.__call__", _report_failures)
        self._states = req_states
        self._rows = Rows(req_states.max_num_reqs, req_states.vocab_size, req_states.device)
        self._ours: set[int] = set()
        self._entering: dict[int, Any] = {}
        self.status: torch.Tensor | None = None

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """There is no call when a request leaves: the next one in its slot tells."""
        self._ours.discard(req_idx)
        if is_ours := _asks(sampling_params):
            self._entering[req_idx] = sampling_params
        return is_ours

    def apply_staged_writes(self) -> None:
        states = self._states
        while self._entering:
            slot, params = self._entering.popitem()
            new = slice(states.prompt_len.np[slot], states.prefill_len.np[slot])
            drawn = states.all_token_ids.gpu[slot, new]
            self._rows.start(slot, params.extra_args[KEY], params.seed or 0, drawn)
            self._ours.add(slot)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        lengths, prefills = ctx.seq_lens_upper_bound_np, self._states.prefill_len.np
        # vLLM also samples after a chunk of a prompt, and drops that token.
        slots = {
            row: slot
            for row, slot in enumerate(ctx.idx_mapping_np.tolist())
            if slot in self._ours and lengths[row] >= prefills[slot]
        }
        if slots:
            self.status = self._rows.step(logits, slots)
        return logits


def _asks(params: Any) -> bool:
    return params is not None and KEY in (params.extra_args or {})


def _admit(inputs: Any, request: Any) -> None:
    """On the request's own copy of its parameters."""
    config, params = inputs.vllm_config, request.sampling_params
    model, name = config.model_config, f"{__name__}:Processor"
    if not {Processor, name} & {*(model.logits_processors or ())}:
        raise ValueError(f"this engine was started without the logits processor {name}")
    reports_processed = model.logprobs_mode.startswith("processed")
    refuse(
        {
            "speculative decoding": config.speculative_config,
            "a diffusion model": model.is_diffusion,
            "batch-sharded sampling": config.parallel_config.enable_batch_sharded_sampling,
            "VLLM_RAISE_ON_LOGIT_NANS": _envs.VLLM_RAISE_ON_LOGIT_NANS,
            f"logprobs_mode={model.logprobs_mode!r}": (
                reports_processed and params.num_logprobs is not None
            ),
            "watermarking": config.watermark_config and params.watermarking,
            "trace_decode_token_ids": params.trace_decode_token_ids,
            "streaming input": request.resumable,
        }
    )
    ordinary = {field: getattr(params, field) for field in (*_TAKEN, "bad_words")}
    if params.thinking_token_budget is None:
        del ordinary["thinking_token_budget"]
    else:
        ordinary["thinking_start"] = config.reasoning_config.reasoning_start_token_ids
        ordinary["thinking_end"] = config.reasoning_config.reasoning_end_token_ids
    prompt, width = request.prompt_token_ids or (), model.get_vocab_size()
    job = new_job(ordinary, params.extra_args[KEY], prompt, inputs.tokenizer, width)
    params.extra_args = {**params.extra_args, KEY: job}
    for field, value in _TAKEN.items():
        setattr(params, field, value)
    if params.n > 1:
        params.seed = 0  # vLLM adds each completion's index, which is then its stream.


def _read_request(original: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    request = original(inputs, *args, **kwargs)
    if _asks(request.sampling_params):
        try:
            _admit(inputs, request)
        except ValueError as error:
            raise _Refusal(str(error)) from None
    return request


def _refuse_beams(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM would drop the extra arguments, and answer without us."""
    if KEY in (request.vllm_xargs or {}):
        raise _Refusal(f"{KEY} cannot sample with beam search")
    return original(request, *args, **kwargs)


def _report_failures(original: Any, sampler: Any, *args: Any, **kwargs: Any) -> Any:
    """A request's count of NaNs reaches the front end with its token, from any process.

    So a failed row's status travels there as a negative count.
    """
    output = original(sampler, *args, **kwargs)
    for each in sampler.logits_processors:
        if isinstance(each, Processor) and (status := each.status) is not None:
            counts = 0 if output.num_nans is None else output.num_nans
            output.num_nans, each.status = torch.where(status > 0, -status, counts), None
    return output


def _end_failed(original: Any, processor: Any, outputs: list[Any], *args: Any, **kw: Any) -> Any:
    running = []
    for output in outputs:
        if output.num_nans_in_logits < 0:
            running += [] if output.finished else [output.request_id]
            cause = f"{KEY}: {cause_of(-output.num_nans_in_logits)}"
            output.finish_reason, output.stop_reason = _ERROR, cause
            output.error = _RequestError(code=KEY, message=cause)
            output.new_token_ids = []
    processed = original(processor, outputs, *args, **kw)
    processed.reqs_to_abort.extend(running)
    return processed


@functools.cache
def _wrap(path: str, around: Callable[..., Any]) -> None:
    owner, _, name = path.rpartition(".")
    original = find(path)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(find(owner), name, wrapper)


_wrap(f"{_ENGINE}.input_processor.InputProcessor.process_inputs", _read_request)
_wrap(f"{_ENGINE}.output_processor.OutputProcessor.process_outputs", _end_failed)
for _request in _CAN_ASK_FOR_BEAMS:
    _wrap(f"vllm.entrypoints.{_request}.to_beam_search_params", _refuse_beams)
