"""transformers' continuous batching: `attach(manager, tokenizer)`.

A request of ours is set up by `generate`'s own code, and its row is drawn as `generate` draws it.
The engine's hook for a logits processor would still leave its sorts and its draw to run on every
row. So for a step with such a request we stand in for both, and run them only if another needs it.
"""

import collections
import functools
import inspect
import re
import types
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from atom_fast._adapters.chats import is_chat
from atom_fast._adapters.models import stated_length
from atom_fast._adapters.tokenizer_kinds import check_tokenizer
from atom_fast._base.arguments import integer, items
from atom_fast.decoding import Drawing, Output, Settings, new_loop
from atom_fast.engines._hooks import find, refuse, require
from atom_fast.sampling import SamplingParams

_BATCHING = "transformers.generation.continuous_batching"
_Manager = find(f"{_BATCHING}.ContinuousBatchingManager", "_generation_step")
_Base = find(f"{_BATCHING}.RequestState", "update_and_check_completion", "to_generation_output")
_FAILED = find(f"{_BATCHING}.RequestStatus.FAILED")
find(f"{_BATCHING}.model_runner.ModelRunner._sample")

_KEY = "atom_fast"
_OPTIONS = (
    *("params", "grammar", "stop", "count_prompt", "chat_options"),
    *("logprobs", "logprobs_mode", "kept", "index"),
)
_MOST_STREAMS = 1 << 20


def attach(manager: Any, tokenizer: Any) -> None:
    """Lets `manager.add_request` and `add_requests` take `generate`'s `params`, `grammar`, `stop`,
    `count_prompt`, `chat_options`, `logprobs`, `logprobs_mode` and `kept`.

    A request with any of them may be a text or a chat too, and its results have a `completion`.
    With `index=i` it is completion i of `generate`'s `n`. Other requests stay the engine's.

    Raises:
        ValueError: the manager has a feature that the adapter cannot serve.
    """
    if not isinstance(manager, _Manager):
        raise TypeError(f"expected a ContinuousBatchingManager, not {type(manager).__name__}")
    check_tokenizer(tokenizer)
    require("transformers", manager, "continuous_batching_config", "distributed_helper")
    require("transformers", manager.logit_processor, "supported_keys")
    config = manager.continuous_batching_config
    refuse(
        {
            "CUDA graphs (set use_cuda_graph=False)": any(config.cuda_graph_booleans),
            "async batching (set use_async_batching=False)": config.use_async_batching,
            "a compiled step": config.varlen_compile_config or config.decode_compile_config,
            "tensor parallelism": manager.distributed_helper.tp_size > 1,
        }
    )
    if _KEY not in manager.logit_processor.supported_keys:
        manager._generation_step = _Stepper(manager)
        manager.logit_processor.supported_keys[_KEY] = _Request
    manager.add_request = functools.partial(_add_request, manager, tokenizer)
    manager.add_requests = functools.partial(_add_requests, manager)


class _Request(NamedTuple):
    """Rides among a state's arguments for logits processors, which outlive a preemption."""

    rows: list[Output]  # One for each of the engine's `num_return_sequences`.
    params: list[SamplingParams]
    settings: Settings

    def __deepcopy__(self, _: Any) -> "_Request":
        return self

    def row_of(self, state: Any) -> Output:
        child = len(self.rows) > 1 and re.search(r"__child#(\d+)$", state.request_id)
        return self.rows[int(child[1]) + 1 if child else 0]


class _Chat(list[Any]):
    """`add_requests` sorts its prompts, and messages have no order."""

    def __lt__(self, _: object) -> bool:
        return False

    __gt__ = __lt__


def _add_requests(manager: Any, inputs: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    if isinstance(inputs, str) or is_chat(inputs):
        raise TypeError("add_requests takes a list of prompts: for one, call add_request")
    prompts = [_Chat(each) if is_chat(each) else each for each in inputs]
    return _Manager.add_requests(manager, prompts, *args, **kwargs)


def _add_request(manager: Any, tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    add = functools.partial(_Manager.add_request, manager)
    options = {name: value for name in _OPTIONS if (value := kwargs.pop(name, None)) is not None}
    if not options:
        return add(*args, **kwargs)
    given = inspect.signature(add).bind(*args, **kwargs).arguments
    if others := given.pop("logit_processor_kwargs", None):
        own = f"it takes {', '.join(_OPTIONS)}, and its sampling settings go in params"
        raise TypeError(f"a request of atom_fast takes no {', '.join(others)}: {own}")
    request = _new_request(manager, tokenizer, given, options)
    first = request.rows[0]
    given |= {"input_ids": first.ids, "max_new_tokens": first.room, "eos_token_id": -1}
    return add(**given, **{_KEY: request})


def _new_request(
    manager: Any, tokenizer: Any, given: dict[str, Any], options: dict[str, Any]
) -> _Request:
    config, model, copies = manager.generation_config, manager.model, manager.num_return_sequences
    index = integer("index", options.pop("index", 0), 0, _MOST_STREAMS // copies)
    if "params" not in options:
        configured = replace(SamplingParams.from_generation_config(config), stop_tokens=())
        options = {"params": configured, "count_prompt": True, **options}
    if manager.continuous_batching_config.return_logprobs and "logprobs" not in options:
        options |= {"logprobs": 0, "logprobs_mode": options.get("logprobs_mode", "processed")}
    limits = given.get("max_new_tokens"), config.max_new_tokens, stated_length(model)
    most = integer("max_new_tokens", next((x for x in limits if x is not None), None), 1)
    prompt = given["input_ids"]
    loop = new_loop(model, tokenizer, [prompt], max_new_tokens=most, n=copies, **options)
    ends = config.eos_token_id if given.get("eos_token_id") is None else given["eos_token_id"]
    ends = items("eos_token_id", ends if isinstance(ends, Iterable) else [ends], _MOST_STREAMS)
    ends = [integer("eos_token_id", each, -1) for each in ends]
    for row in loop.rows:
        row.stream += index * copies
        # The engine's EOS rules, but a grammar and a chat need their own too.
        needs_own = row.matcher is not None or is_chat(prompt)
        row.ends = {*(row.ends if needs_own else ()), *ends} - {-1}
    params = loop.params(width := loop.driver.width or 0)
    # So that a bad id is this caller's error, and not the engine's.
    Drawing(loop.rows[:1], params[:1], loop.settings, width, torch.device("cpu"))
    return _Request(loop.rows, params, loop.settings)


class _State(_Base):  # type: ignore[misc, valid-type]
    """A request's state from its first draw on. Our row says when it ends, and why."""

    def update_and_check_completion(self, token_id: int, logprob: float | None) -> Any:
        row = self.logit_processor_kwargs[_KEY].row_of(self)
        if row.error:
            # The engine delivers only a request that has finished, or that streams.
            self.status, self.error, self.streaming = _FAILED, str(row.error), True
            return True
        self._eos_token_ids = {token_id} if row.has_ended else set()
        return super().update_and_check_completion(token_id, logprob)

    def to_generation_output(self) -> Any:
        output, request = super().to_generation_output(), self.logit_processor_kwargs[_KEY]
        row, settings = request.row_of(self), request.settings
        output.completion = row.completion(
            with_logprobs=settings.top is not None, with_kept=settings.kept
        )
        return output


class _Stepper:
    """The manager's `_generation_step`."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._drawing: Drawing | None = None

    def __call__(self) -> None:
        processor = self._manager.batch_processor
        runner, batch = processor.model_runner, processor.inputs_and_outputs.requests_in_batch
        # Their logits come in this order, and before those of unfinished prompts.
        states = [each.state for each in batch if each.has_new_token]
        theirs = runner.logit_processor
        if any(_KEY in state.logit_processor_kwargs for state in states):
            runner.logit_processor = types.SimpleNamespace(do_processing=False)
            runner._sample = functools.partial(self._sample, runner, theirs, states)
        try:
            _Manager._generation_step(self._manager)
        finally:
            runner.logit_processor = theirs
            vars(runner).pop("_sample", None)

    def _sample(
        self, runner: Any, theirs: Any, states: list[Any], scores: torch.Tensor, out: torch.Tensor
    ) -> None:
        ours = {
            at: state for at, state in enumerate(states) if _KEY in state.logit_processor_kwargs
        }
        rows, places = self._draw(scores[0], ours), list(ours)
        if len(ours) < len(states):
            # On all rows, so that the others get the very random numbers that they would.
            scores[0, places] = 0  # A NaN of ours would fail the batch.
            inputs = runner.inputs_and_outputs.get_model_kwargs()
            last = inputs["input_ids"][0, inputs["logits_indices"]]
            processed = theirs(last, scores[0], inputs["logits_processor_args"])
            type(runner)._sample(runner, processed[None], out)
        out[0, places] = out.new_tensor([row.ids[-1] for row in rows])
        if runner.return_logprobs:
            logprobs = [row.deltas[-1].logprobs or 0.0 for row in rows]
            out[1, places] = out.new_tensor(logprobs, dtype=torch.float32).view(torch.int32)

    def _draw(self, logits: torch.Tensor, states: dict[int, Any]) -> list[Output]:
        """Gives each row a token or an error."""
        if self._drawing is None:
            slots = self._manager.continuous_batching_config.max_requests_per_batch
            self._drawing = Drawing.with_slots(slots, logits.shape[1], logits.device)
        rows: dict[int, Output] = {}
        params, groups = {}, collections.defaultdict(list)
        for place, state in states.items():
            state.__class__, request = _State, state.logit_processor_kwargs[_KEY]
            row = rows[place] = request.row_of(state)
            params[row] = request.params[row.number]
            groups[request.settings].append(place)
        for settings, places in groups.items():
            group = [rows[place] for place in places]
            self._drawing.seat({row: params[row] for row in group}, settings, keep=params)
            own = logits[: len(places)] if places[-1] < len(places) else logits[places]
            outcomes = self._drawing.draw(own[:, None], None, group, [[] for _ in group])
            for row, outcome in zip(group, outcomes, strict=True):
                row.advance(*outcome)
        return list(rows.values())
