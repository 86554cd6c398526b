"""What vLLM and SGLang share. Their front end checks a request, and a worker then draws for it.

The front end has the tokenizer and can still refuse. It settles all that a worker needs, the seed
too, as a job in JSON text. So every rank draws alike, and a preempted request goes on as it was.
"""

import dataclasses
import difflib
import json
import math
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from atom_fast._adapters.openai_request import READ, read_request
from atom_fast._base.arguments import optional_flag
from atom_fast._contract.checks import MAX_ENTRIES, dialect_name
from atom_fast._contract.layout import pack
from atom_fast._contract.params import DECLARATIONS, as_dict, checked_values, with_defaults_of
from atom_fast.decoding import open_thought, with_breakers_below
from atom_fast.sampling import Sampler, SamplingParams

KEY = "atom_fast"  # Of a request's extra arguments.
MOST_TEXT = 1 << 20
MOST_ENTRIES = 1 << 14  # Every row of a worker gets as much room as the request that needs most.

# The engine ends a request, so it must know these.
_STOPPING = ("min_tokens", "stop_tokens", "stop_token_ids")
_NAMES = {*READ, *DECLARATIONS, "count_prompt"}


def new_job(
    ordinary: Mapping[str, Any], extra: Any, prompt: Sequence[int], tokenizer: Any, width: int
) -> str:
    """`ordinary` has the engine's own sampling fields, by `from_openai`'s names.

    Raises:
        ValueError: names the bad setting. It is the one error that engines pass to the client.
    """
    try:
        settings = _settings(extra, taken=(*ordinary, *_STOPPING))
        count_prompt = optional_flag("count_prompt", settings.pop("count_prompt", None), True)
        params = with_breakers_below(width, _params({**ordinary, **settings}, tokenizer))
        if (entries := len(pack(params, width).entries)) > MOST_ENTRIES:
            raise ValueError(f"the settings list {entries:,} ids: the limit is {MOST_ENTRIES:,}")
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{KEY}: {error}") from None
    if params.seed is None:
        params = dataclasses.replace(params, seed=secrets.randbits(64))
    tokens = [token for token in prompt if 0 <= token < width]  # The others stand for images.
    history = tokens if count_prompt else open_thought(params, tokens)
    return json.dumps({"version": 1, "params": as_dict(params), "history": history})


def _settings(extra: Any, taken: Sequence[str]) -> dict[str, Any]:
    if isinstance(extra, str):
        if len(extra) > MOST_TEXT:
            raise ValueError(f"the settings have over {MOST_TEXT:,} characters")
        try:
            extra = json.loads(extra)
        except json.JSONDecodeError as error:
            raise ValueError(f"the settings are not JSON: {error}") from None
    if not isinstance(extra, Mapping):
        raise TypeError(f"expected a dict of settings, or its JSON text, not {reprlib.repr(extra)}")
    for name in extra:
        if name in taken:
            raise ValueError(f"give {name} in the request's own field for it")
        if name not in _NAMES:
            close = difflib.get_close_matches(str(name)[:64], _NAMES, 1, 0.75)
            advice = f": did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"there is no setting {reprlib.repr(name)}{advice}")
    return {name: value for name, value in extra.items() if value is not None}


def _params(fields: dict[str, Any], tokenizer: Any) -> SamplingParams:
    """From `from_openai`'s names, and those of `SamplingParams` that it lacks."""
    dialect = dialect_name("dialect", fields.pop("dialect", "vllm"))
    own = {name: fields.pop(name) for name in fields.keys() - READ}
    found = read_request(fields, tokenizer, dialect, MAX_ENTRIES)
    for name in own.keys() & found.keys():
        raise ValueError(f"the request sets both {name} and {found[name].field}: drop one")
    params = SamplingParams(**checked_values(found), **own)
    return params if tokenizer is None else with_defaults_of(tokenizer, params)


class Rows:
    """A row for each of the engine's slots. Nothing here waits for the device."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        idle = SamplingParams(seed=0)
        self._sampler = Sampler(idle, width, rows=slots, device=device, strict=False)

    def start(self, slot: int, job: Any, stream: int, drawn: torch.Tensor) -> None:
        """`drawn` is what the request made before it was preempted."""
        try:
            read = json.loads(job)
            params, history = SamplingParams(**read["params"]), read["history"]
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{KEY} serves only the engine's Python front end") from None
        self._sampler.reset(slot, params, history, stream=stream)
        self._sampler._resume(slot, drawn)

    def step(self, logits: torch.Tensor, slots: Mapping[int, int]) -> torch.Tensor:
        """Leaves one token possible in each row of `logits` that `slots` maps to a slot.

        Returns:
            int32 `[len(logits)]` on the device: 0, or the status of a row that has failed.
        """

        def on_device(values: list[int]) -> torch.Tensor:
            return torch.tensor(values, device="cpu").to(logits.device, non_blocking=True)

        rows = on_device(list(slots))
        by_row = on_device([slots.get(row, -1) for row in range(len(logits))])
        tokens = self._sampler.step(logits, slots=by_row)
        logits.index_fill_(0, rows, -math.inf)
        logits.index_put_((rows, tokens[rows]), logits.new_zeros(()))
        return self._sampler.status[by_row] * (by_row >= 0)
