"""Drives a Hugging Face causal model."""

from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from atom_fast._adapters import models
from atom_fast._adapters.heads import Headless

# One row's cache. For each layer, its keys and values as `[heads, tokens, size]`, or nothing.
Columns = list[tuple[Tensor, ...]]


class Memory(Protocol):
    """Keeps rows' columns from one batch to another."""

    def recall(self, ids: list[int]) -> tuple[int, Columns]:
        """How many of the first ids it knows, and columns that begin with theirs."""

    def store(self, ids: list[int], columns: Columns) -> None:
        """The columns are only lent."""


def _caches() -> ModuleType:
    from atom_fast._adapters import caches  # It needs transformers, which is optional.

    return caches


class CausalDriver:
    """With `headless`, its batches give the head's input wherever they would give logits."""

    def __init__(self, model: Any, headless: Headless | None = None) -> None:
        self.model = model if headless is None else headless.model
        self.arguments, self._headless = models.forward_arguments(model), headless
        self.cache_name = next(
            (name for name in models.CACHE_NAMES if name in self.arguments), None
        )
        self.context = models.context_length(model)
        self.known_tokens: int | None = len(model.get_input_embeddings().weight)
        self.width: int | None = getattr(models.text_config(model), "vocab_size", None)
        if headless is not None:
            self.width = len(headless.layer.weight)
        generation = getattr(model, "generation_config", None)
        self.bos_id: int | None = getattr(generation, "bos_token_id", None)
        self.adds_tokens = models.adds_virtual_tokens(model)
        self.pads = models.mixes_rows(model) or models.ignores_left_padding(model)
        # Whether rows can be copied and dropped is only certain once there is a cache to look at.
        self.may_select = models.takes_dynamic_cache(model) and not models.keeps_state_in_modules(
            model
        )

    def check_can_take_back(self, what: str = "take tokens back") -> None:
        if reason := self._obstacle():
            name = type(models.unwrapped(self.model)).__name__
            raise ValueError(f"{name} cannot {what}: {reason}")

    def _obstacle(self) -> str | None:
        if self.adds_tokens:
            return "it adds virtual tokens to each pass, and so runs without a cache"
        if models.is_recurrent(self.model):
            return "it has a recurrent state, which cannot be cut back"
        if self.cache_name is None or not models.takes_dynamic_cache(self.model):
            return "it has no cache of keys and values that can be cut back"
        if kinds := _caches().other_than_attention(self.model.config):
            return f"its cache holds a recurrent or other state ({', '.join(sorted(kinds))})"
        if models.forgets_by_cache(self.model):
            return "its sliding window needs a cache that forgets, which cannot be cut back"
        if not self.pads:
            return "it would count the padding that lines its rows up again"
        return models.why_passes_differ(self.model)

    def new_batch(
        self, *, takes_back: bool, memory: Memory | None = None
    ) -> "CausalBatch | RowByRow":
        if takes_back or memory:
            self.check_can_take_back()
            return CausalBatch(self, takes_back=True, memory=memory)
        return RowByRow(self) if models.mixes_rows(self.model) else CausalBatch(self, False)

    def run(self, inputs: dict[str, Any]) -> tuple[Any, Tensor]:
        """The model's output, and its logits or hidden states."""
        if self._headless is not None:
            return self._headless(**inputs, return_dict=True)
        output = self.model(**inputs, return_dict=True)
        return output, output.logits


class RowByRow:
    """A pass for each row, for a model that is only right on one."""

    def __init__(self, driver: CausalDriver) -> None:
        self._driver = driver
        self._rows: list[CausalBatch] = []

    def start(self, prompts: list[list[int]], *, use_cache: bool) -> Tensor:
        self._rows = [CausalBatch(self._driver, takes_back=False) for _ in prompts]
        pairs = zip(self._rows, prompts, strict=True)
        return torch.cat([row.start([ids], use_cache=use_cache) for row, ids in pairs])

    def extend(self, tokens: list[list[int]], *, use_cache: bool) -> Tensor:
        pairs = zip(self._rows, tokens, strict=True)
        return torch.cat([row.extend([new], use_cache=use_cache) for row, new in pairs])

    def take_back(self, counts: list[int]) -> None:
        for row, count in zip(self._rows, counts, strict=True):
            row.take_back([count])

    def leave_memory(self) -> None:
        """It has none."""

    def keep(self, rows: list[int]) -> None:
        self._rows = [self._rows[row] for row in rows]


class CausalBatch:
    """The rows and the model's cache, which have the same columns.

    Below, `.` is padding, and `x` is filler or a token that was taken back. Holes would stretch
    sliding windows and ALiBi's distances, so the next pass first lines the rows up:

        . . a b c d x         a b c d
        . f g h x x x   ->    . f g h
    """

    def __init__(
        self, driver: CausalDriver, takes_back: bool, memory: Memory | None = None
    ) -> None:
        self._driver, self._model, self._takes_back = driver, driver.model, takes_back
        self._device, self._memory = self._model.device, memory
        self._ids = torch.empty(0, 0, dtype=torch.int64)
        self._starts: list[int] = []  # Each row's first column.
        self._ends: list[int] = []  # The column after each row's last.
        self._shown: list[int] = []  # The caller's rows. The cache could not lose the others.
        self._cache: Any = None

    def start(self, prompts: list[list[int]], *, use_cache: bool) -> Tensor:
        if not self._driver.pads and len(set(map(len, prompts))) > 1:
            name = type(models.unwrapped(self._model)).__name__
            raise ValueError(f"{name} takes no padding, so a batch's prompts need equal lengths")
        places: dict[tuple[int, ...], int] = {}
        sources = [places.setdefault(tuple(ids), len(places)) for ids in prompts]
        if len(places) < len(prompts) and self._driver.may_select:
            logits = self._read(list(map(list, places)), use_cache)
            if self._select(sources):
                return logits[sources]
        return self._read(prompts, use_cache)

    def _read(self, prompts: list[list[int]], use_cache: bool) -> Tensor:
        """The memory fills the columns up to the first that some row must read."""
        self._lay_out(prompts)
        new = width = self._ids.shape[1]
        if self._memory and use_cache:
            known, columns = zip(*(self._memory.recall(ids[:-1]) for ids in prompts), strict=True)
            new = max(len(ids) - length for ids, length in zip(prompts, known, strict=True))
            if new < width:
                self._cache = _caches().filled(
                    self._model.config, columns, self._starts, width - new
                )
        return self._forward(new, use_cache, kept=1)[:, 0]

    def extend(self, tokens: list[list[int]], *, use_cache: bool) -> Tensor:
        longest = max(map(len, tokens))
        if longest > 1 and not self._takes_back:
            raise ValueError("this batch was made for one token per row at a time")
        self._line_up(longest, use_cache)
        columns = [[0] * longest] * len(self._ends)
        for row, new in zip(self._shown, tokens, strict=True):
            columns[row] = [*new, *[0] * (longest - len(new))]
            self._ends[row] += len(new)
        self._ids = torch.cat([self._ids, torch.tensor(columns, device=self._device)], dim=1)
        logits = self._forward(longest, use_cache)
        return logits if len(self._shown) == len(logits) else logits[self._shown]

    def take_back(self, counts: list[int]) -> None:
        if any(counts) and not self._takes_back:
            raise ValueError("this batch was not made to take tokens back")
        for row, count in zip(self._shown, counts, strict=True):
            self._ends[row] -= count

    def keep(self, rows: list[int]) -> None:
        if len(rows) < len(self._shown):
            self._remember([row for index, row in enumerate(self._shown) if index not in rows])
            self._shown = [self._shown[row] for row in rows]
            if not rows:
                self._cache = None
            self._select(self._shown)

    def leave_memory(self) -> None:
        self._remember(self._shown)
        self._memory = None

    def _remember(self, rows: list[int]) -> None:
        if self._memory and self._cache is not None:
            for row in rows:
                span = slice(self._starts[row], self._ends[row])
                columns = _caches().columns_of(self._cache, row, span)
                self._memory.store(self._ids[row, span].tolist(), columns)

    def _lay_out(self, rows: list[list[int]]) -> None:
        """Begins again, with no cache."""
        width = max(map(len, rows))
        padded = [[0] * (width - len(ids)) + list(ids) for ids in rows]
        self._ids = torch.tensor(padded, dtype=torch.int64, device=self._device)
        self._set_starts([width - len(ids) for ids in rows])
        self._ends, self._shown = [width] * len(rows), list(range(len(rows)))
        self._cache = None

    def _set_starts(self, starts: list[int]) -> None:
        self._starts = starts
        self._padding = torch.tensor(starts, device=self._device)[:, None]

    def _select(self, rows: list[int]) -> bool:
        """Makes these the batch's rows, if the cache allows it."""
        index = torch.tensor(rows, dtype=torch.int64, device=self._device)
        if self._cache is not None:
            recurrent = models.is_recurrent(self._model)
            if not (
                self._driver.may_select
                and _caches().can_select_rows(self._cache, recurrent=recurrent)
            ):
                return False
            self._cache.reorder_cache(index)
        self._ids = self._ids[index]
        self._set_starts([self._starts[row] for row in rows])
        self._ends, self._shown = [self._ends[row] for row in rows], list(range(len(rows)))
        return True

    def _line_up(self, coming: int, use_cache: bool) -> None:
        """Makes the rows end in the last column, and sheds columns that are padding in all."""
        width, context = self._ids.shape[1], self._driver.context
        ragged = any(self._ends[row] != width for row in self._shown)
        # GPT-Neo and MPT count padding against their limit.
        must_move = ragged or (context is not None and width + coming > context)
        if use_cache and self._cache is not None:
            may_move = len(self._shown) == len(self._ends) and (ragged or min(self._starts) > 0)
            if (may_move and self._realign()) or not must_move:
                return
        ids = self._ids.tolist()
        self._lay_out([ids[row][self._starts[row] : self._ends[row]] for row in self._shown])

    def _realign(self) -> bool:
        end = max(self._ends)
        shifts = [end - each for each in self._ends]
        starts = [each + shift for each, shift in zip(self._starts, shifts, strict=True)]
        first = min(starts)
        if not _caches().realign(self._cache, shifts, first, end):
            return False
        if any(shifts):
            moved = [ids.roll(shift) for ids, shift in zip(self._ids, shifts, strict=True)]
            self._ids = torch.stack(moved)
        self._ids = self._ids[:, first:end]
        self._set_starts([each - first for each in starts])
        self._ends = [end - first] * len(starts)
        return True

    def _forward(self, count: int, use_cache: bool, kept: int = 0) -> Tensor:
        """The logits of the last `kept` or `count` columns. A cache holds all before the latter."""
        driver, cache, kept = self._driver, self._cache, kept or count
        if driver.adds_tokens:  # Preparing the inputs would add them a second time.
            inputs = {"input_ids": self._ids, "attention_mask": torch.ones_like(self._ids)}
            return _last(driver.run(inputs)[1], kept)
        columns = torch.arange(self._ids.shape[1], device=self._device)
        positions = columns - self._padding
        # Even with no padding: transformers skips a mask of ones, and some models need one.
        offered = {
            "attention_mask": (positions >= 0).long(),
            "position_ids": positions.clamp_(min=0),
            "cache_position": columns if cache is None else columns[-count:],  # Early releases.
            "logits_to_keep": kept,
        }
        given = {name: value for name, value in offered.items() if name in driver.arguments}
        if driver.cache_name and cache is not None:
            given[driver.cache_name] = cache
        elif driver.cache_name and use_cache and self._takes_back:
            given[driver.cache_name] = _caches().keeping_everything(self._model.config)
        # Each architecture knows what to slice, and when a cache has gone stale.
        inputs = self._model.prepare_inputs_for_generation(
            self._ids,
            next_sequence_length=None if cache is None else count,
            is_first_iteration=cache is None,
            use_cache=use_cache,
            **given,
        )
        if cache is not None and all(inputs.get(name) is None for name in models.CACHE_NAMES):
            self._cache = None  # In early releases, Phi-3 drops its cache but still slices the ids.
            return self._forward(count, use_cache, kept)
        output, logits = driver.run(inputs)
        self._cache = output.get(driver.cache_name) if use_cache else None
        if self._cache is not None and self._cache is not cache:
            _caches().make_growing(self._cache)
        return _last(logits, kept)


def _last(logits: Tensor, count: int) -> Tensor:
    logits = logits[:, -count:]
    return logits.float() if logits.dtype == torch.float64 else logits
