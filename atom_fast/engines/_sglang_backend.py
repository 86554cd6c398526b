"""Our sampler as SGLang's backend. It draws a token, and leaves SGLang no other to pick.

A backend is given no requests, and cannot refuse or end one. Four hooks see to that.
"""

import copy
import dataclasses
from http import HTTPStatus
from typing import Any, NamedTuple

import torch

from atom_fast.engines._hooks import find, refuse
from atom_fast.engines._jobs import KEY, Rows, new_job
from atom_fast.sampling import cause_of

_SRT, _MANAGERS = "sglang.srt", "sglang.srt.managers"
_Base = find(f"{_SRT}.layers.sampler.Sampler")
_Abort = find(f"{_MANAGERS}.req_types.FINISH_ABORT")
_context = find(f"{_SRT}.runtime_context", "get_exec", "get_parallel", "get_spec")
_ALL = find(f"{_SRT}.sampling.sampling_params.TOP_K_ALL")
_BACKENDS = find(f"{_SRT}.arg_groups.choices.BUILT_IN_SAMPLING_BACKENDS")
_USES_MLX = find(f"{_SRT}.environ.envs.SGLANG_USE_MLX")
find(f"{_MANAGERS}.req.Req", "extend_is_final", "request_finish")
find(f"{_MANAGERS}.schedule_batch.ScheduleBatch.num_prefill_rows")

_STREAM = f"{KEY}_stream"
# The fields that we take over, each with the value at which SGLang leaves it alone. The temperature
# stays for its log-probabilities. So do its masks: min_new_tokens and grammars.
_TAKEN = {
    **{"top_k": _ALL, "top_p": 1.0, "min_p": 0.0, "logit_bias": None, "sampling_seed": None},
    **{"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
}


@dataclasses.dataclass
class _Seat:
    """A request's time in one slot. The scheduler may run a launch ahead of its `output_ids`."""

    slot: int
    retractions: int
    steps: int
    # By step: the batch's status on its way to the host, its arrival, and the request's row.
    statuses: dict[int, tuple[torch.Tensor, Any, int]] = dataclasses.field(default_factory=dict)


class _Draw(NamedTuple):
    request: Any
    seat: _Seat
    step: int
    drawn: list[int] | None  # For a new seat: what the request has made so far.


class _Launch(list[Any]):
    """A batch's `custom_params`, as only declared fields reach the backend."""

    draws: dict[int, _Draw]
    slots: int


class Backend(_Base):  # type: ignore[misc, valid-type]
    """Draws for the requests that have `atom_fast` among their `custom_params`."""

    _rows: Rows | None = None

    def forward(
        self, logits_output: Any, sampling_info: Any, return_logprob: bool, *args: Any, **kw: Any
    ) -> Any:
        if isinstance(launch := sampling_info.custom_params, _Launch):
            logits = logits_output.next_token_logits
            if return_logprob:
                kw["logprob_logits"] = logits.clone()
            self._draw(logits, launch)
        return super().forward(logits_output, sampling_info, return_logprob, *args, **kw)

    def _draw(self, logits: torch.Tensor, launch: _Launch) -> None:
        rows = self._rows = self._rows or Rows(launch.slots, logits.shape[1], logits.device)
        slots = {}
        for row, (request, seat, _, drawn) in launch.draws.items():
            try:
                if drawn is not None:
                    extra = request.sampling_params.custom_params
                    tokens = torch.tensor(drawn, dtype=torch.int32, device="cpu")
                    rows.start(seat.slot, extra[KEY], extra.get(_STREAM, 0), tokens)
                slots[row] = seat.slot
            except (TypeError, ValueError) as error:
                request.request_finish(_Abort(str(error), HTTPStatus.BAD_REQUEST))
        if slots:
            status = rows.step(logits, slots).to("cpu", non_blocking=True)
            arrival = None if logits.is_cpu else torch.accelerator.current_stream().record_event()
            for row in slots:
                draw = launch.draws[row]
                draw.seat.statuses[draw.step] = status, arrival, row


def _asks(params: Any) -> bool:
    return KEY in (params.custom_params or {})


def _admit(request: Any, manager: Any, given: Any, *_: Any, **__: Any) -> None:
    if not _asks(params := request.sampling_params):
        return
    config = _context.get_exec()
    backend = config.kernel.sampling_backend
    refuse(
        {
            # These two would never call us.
            f"the sampling backend {backend!r}": backend not in _BACKENDS,
            "MLX": _USES_MLX.get(),
            # Its log-probabilities, those of other requests too, would lose the trainer's bits.
            "rl_on_policy_target": config.deterministic.rl_on_policy_target,
            "speculative decoding": _context.get_spec().speculative_algorithm,
            "a diffusion model": config.dllm.dllm_algorithm,
            "watermarking": config.features.enable_watermark,
            "pipeline parallelism": _context.get_parallel().pp_size > 1,
            "beam search": (params.beam_width or 1) > 1,
            "return_sampling_mask": given.return_sampling_mask,
            "a session": given.session_params,
        }
    )
    ordinary = {field: getattr(params, field) for field in ("temperature", *_TAKEN)}
    ordinary["seed"] = ordinary.pop("sampling_seed")
    if given.sampling_params.get("temperature") == 0:  # SGLang has turned it into a top-k of 1.
        ordinary["temperature"] = 0
    width, prompt = manager.model_config.vocab_size, request.input_ids or ()
    job = new_job(ordinary, params.custom_params[KEY], prompt, manager.tokenizer, width)
    params.custom_params = {**params.custom_params, KEY: job, _STREAM: 0}
    for field, value in _TAKEN.items():
        setattr(params, field, value)


def _number_sample(sample: Any, params: Any, sample_index: int) -> Any:
    if _asks(params):
        sample = copy.copy(params)
        sample.custom_params = {**params.custom_params, _STREAM: sample_index}
    return sample


def _plan_launch(_: Any, scheduler: Any, batch: Any) -> None:
    draws, prefills = {}, batch.num_prefill_rows()
    for row, request in enumerate(batch.reqs):
        # SGLang also samples after a chunk of a prompt, and drops that token.
        if not _asks(request.sampling_params) or (row < prefills and not request.extend_is_final):
            continue
        seat, drawn = getattr(request, KEY, None), None
        place = request.kv.req_pool_idx, request.retraction_count
        if seat is None or (seat.slot, seat.retractions) != place:
            drawn = list(request.output_ids)
            setattr(request, KEY, seat := _Seat(*place, len(drawn)))
        draws[row] = _Draw(request, seat, seat.steps, drawn)
        seat.steps += 1
    if draws:
        launch = batch.sampling_info.custom_params = _Launch(
            batch.sampling_info.custom_params or ()
        )
        launch.draws, launch.slots = draws, len(scheduler.sampling_params_pool.top_ks_host)


def _end_failed(request: Any, new_accepted_len: int = 1) -> None:
    step = len(request.output_ids) - new_accepted_len
    if (seat := getattr(request, KEY, None)) and step in seat.statuses:
        status, arrival, row = seat.statuses.pop(step)
        if arrival is not None:
            arrival.synchronize()  # It is past: SGLang has waited for this step's tokens.
        if code := int(status[row]):
            cause = f"{KEY}: {cause_of(code)}"
            request.request_finish(_Abort(cause, HTTPStatus.INTERNAL_SERVER_ERROR))
            request.finished_len = step


def install() -> None:
    hooks = find(f"{_SRT}.plugins.hook_registry", "HookRegistry", "HookType")
    before, after = hooks.HookType.BEFORE, hooks.HookType.AFTER
    for path, hook, kind in (
        (f"{_MANAGERS}.tokenizer_manager.TokenizerManager._create_tokenized_object", _admit, after),
        (f"{_SRT}.sampling.sampling_params.SamplingParams.for_sample", _number_sample, after),
        (f"{_MANAGERS}.scheduler.Scheduler._set_sampling_launch_state", _plan_launch, after),
        (f"{_MANAGERS}.req.Req.update_finish_state", _end_failed, before),
    ):
        find(path)  # The registry would only log a missing one.
        hooks.HookRegistry.register(path, hook, kind)
    # Under SGLang's own names, since it goes by the name to sample for the other requests.
    for name in _BACKENDS:
        find(f"{_SRT}.layers.sampler.register_sampler_backend")(name, Backend)
