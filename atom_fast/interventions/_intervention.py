"""The public class: reads, merges and applies the lists of edits."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from atom_fast._base.pickles import PickledByName
from atom_fast.interventions import _json, _logits
from atom_fast.interventions._active import Prepared
from atom_fast.interventions._plan import prepare
from atom_fast.interventions._schema import (
    EditLists,
    read_sampling,
    write_field,
)
from atom_fast.sampling import SamplingParams


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Intervention(EditLists, PickledByName):
    """Edits to a Hugging Face causal model, as NeuronDump describes them.

    The keyword arguments are the JSON's fields and take the same lists and dicts; they are kept as
    tuples. docs/interventions.md gives each one's effect. A bad value raises ValueError.
    """

    @classmethod
    def from_json(cls, text: str | bytes) -> "Intervention":
        """Checks the form. Indices and names are checked when it meets a model."""
        what = "the intervention"
        known = [field.name for field in dataclasses.fields(cls)]
        return cls(**_json.members(what, _json.load(what, text), known))

    @staticmethod
    def sampling_from_json(text: str | bytes) -> SamplingParams:
        """Reads `{temperature, top_k, top_p, seed, forced}`. With no temperature it is greedy."""
        return read_sampling(text)

    def to_json(self) -> str:
        """The fields that are not empty, in the form that `from_json` reads."""
        return json.dumps(self._plain())

    def merge(self, other: "Intervention") -> "Intervention":
        """A new intervention with these items and then the other's."""
        if not isinstance(other, Intervention):
            raise TypeError(f"other must be an Intervention, not {type(other).__name__}")
        joined = {field: items + getattr(other, field) for field, items in vars(self).items()}
        for field in ("skip_layers", "zero_tensors"):
            joined[field] = sorted(set(joined[field]))
        return Intervention(**joined)

    def masks_token(self, token: int) -> bool:
        return any(first <= token <= last for first, last in self.mask_tokens)

    @contextmanager
    def apply(self, model: Any, tokenizer: Any = None) -> Iterator[None]:
        """Edits the model until the block ends. Only `steer` and `patch` need the tokenizer.

        Everything is checked before anything changes. Nested blocks act as their merge.
        """
        on_logits = _logits.hooks(self, model)
        prepared = self._prepare(model, tokenizer)
        with dataclasses.replace(prepared, hooks=prepared.hooks + on_logits).active():
            yield

    def _prepare(self, model: Any, tokenizer: Any) -> Prepared:
        """All but the logit edits, checked and ready to install."""
        return prepare(self, model, tokenizer)

    def _sampling_params(self, params: SamplingParams, vocab_size: int) -> SamplingParams:
        """The logit edits, added to a row's parameters."""
        return _logits.added_to(params, self, vocab_size)

    def _plain(self) -> dict[str, Any]:
        return {field: write_field(field, items) for field, items in vars(self).items() if items}

    def __repr__(self) -> str:
        given = (f"{field}={items!r}" for field, items in self._plain().items())
        return f"Intervention({', '.join(given)})"

    # Pickles hold plain values, so that they name none of the private item classes.
    def __getstate__(self) -> dict[str, Any]:
        return self._plain()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Intervention(**state)))
