"""A model's loss on whole texts, in a unit that does not depend on the vocabulary."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast._adapters import models
from atom_fast._adapters.tokenizer_kinds import check_tokenizer
from atom_fast._adapters.tokenizers import Tokenizer, adapted
from atom_fast._base.arguments import integer, optional_flag
from atom_fast._base.pickles import PickledByName
from atom_fast._base.progress import progress_bar
from atom_fast.scoring._nats import token_nats
from atom_fast.scoring._texts import Texts, checked_texts, lossless_ids

Ids = NDArray[np.int32]

_IGNORED = -100
# Also the tokens in a batch. With 262,144 entries, that many rows of logits are 1 or 2 GB.
_USUAL_WINDOW = 2048


@dataclasses.dataclass(frozen=True)
class Score(PickledByName):
    """Totals over all texts: `chars` are code points, and `bytes` are UTF-8's."""

    nats: float
    chars: int
    bytes: int
    tokens: int

    @property
    def nats_per_char(self) -> float:
        return self.nats / self.chars

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.bytes


class _Window(NamedTuple):
    ids: Ids  # The model reads all but the last, and predicts all but the first.
    scored_before: int  # So many predictions at its start belong to the window before.


def score(
    model: Any,
    tokenizer: Any,
    texts: Texts,
    *,
    window: int | None = None,
    overlap: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
    bos_each_window: bool | None = None,
) -> Score:
    """Scores every token of each text once: the first after a BOS, and no closing EOS.

    Args:
        model: a Hugging Face causal model, or a causal callable from int64 ids `[rows, length]`
            to logits `[rows, length, vocabulary]`.
        tokenizer: a Hugging Face tokenizer or an `AtomTokenizer`.
        window: the most ids that the model reads at once. By default its length, up to 2,048.
        overlap: how many ids of the window before each later one reads again.
        batch_size: windows in a batch. By default, as many as hold 2,048 ids.
        progress: whether to show a bar. None shows it on a terminal.
        bos_each_window: whether later windows start with a BOS too. By default they do if the
            tokenizer adds one to a text.

    Raises:
        ValueError: the tokenizer loses some of a text, beyond Unicode normalisation.
    """
    if not callable(model) or getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise TypeError(f"expected a causal model or a callable, not {type(model).__name__}")
    if models.looks_ahead(model):
        raise TypeError(
            f"this {type(model).__name__} is not causal: it sees the tokens that it is to predict"
        )
    check_tokenizer(tokenizer)
    tokenizer = adapted(tokenizer)
    added = _added_before_text(tokenizer)
    bos = np.array(added or [tokenizer.start_token(model)], np.int32)
    has_bos = optional_flag("bos_each_window", bos_each_window, bool(added))
    longest = (models.context_length(model) or 2**31) - models.virtual_tokens(model)
    if window is None:
        window = min(models.stated_length(model) or longest, longest, _USUAL_WINDOW)
    window = integer("window", window, len(bos) + has_bos, longest)
    overlap = integer("overlap", overlap, 0, window - 1 - has_bos * len(bos))
    if batch_size is not None:
        batch_size = integer("batch_size", batch_size, 1)

    windows = list[_Window]()
    chars = size = tokens = 0
    for index, text in checked_texts(texts, "texts"):
        ids = lossless_ids(tokenizer, text, f"texts[{index}]")
        chars, size, tokens = chars + len(text), size + len(text.encode()), tokens + len(ids)
        windows += _windows(bos, ids, window, overlap, has_bos)
    _check_ids(model, windows)

    nats = 0.0
    with models.evaluating(model), progress_bar("scoring", tokens, progress, unit=" tokens") as bar:
        for batch in _batches(windows, batch_size):
            inputs, targets = _padded(batch, int(bos[0]))
            logits = _logits(model, inputs, [len(each.ids) - 1 for each in batch])
            nats += float(token_nats(logits, targets.to(logits.device)).cpu().double().sum())
            del logits  # Or the next batch's would be made beside them.
            bar.update(int((targets != _IGNORED).sum()))
    return Score(nats, chars, size, tokens)


def _added_before_text(tokenizer: Tokenizer) -> list[int]:
    """Most often the BOS or nothing. XGLM's is its EOS, and GLM's is two tokens."""
    own = tokenizer.text_ids("a").tolist()
    return list(itertools.takewhile(lambda token: token not in own, tokenizer.prompt_ids("a")))


def _windows(bos: Ids, ids: Ids, window: int, overlap: int, has_bos: bool) -> Iterator[_Window]:
    """The BOS takes up places in each window that has it."""
    ids, done = np.concatenate([bos, ids]), len(bos) - 1
    while done < len(ids) - 1:
        first = max(0, done - overlap)
        lead = bos[:first] if has_bos or done < len(bos) else bos[:0]
        end = first + window - len(lead)
        yield _Window(np.concatenate([lead, ids[first : end + 1]]), len(lead) + done - first)
        done = end


def _check_ids(model: Any, windows: list[_Window]) -> None:
    if not windows:
        raise ValueError("there is no text in texts: the tokenizer gives no tokens for them")
    if hasattr(model, "get_input_embeddings"):
        known, highest = len(model.get_input_embeddings().weight), max(w.ids.max() for w in windows)
        if highest >= known:
            raise ValueError(f"the tokenizer gives the id {highest}, outside the model's {known:,}")


def _batches(windows: list[_Window], batch_size: int | None) -> Iterator[list[_Window]]:
    """Longest first, so that there is little padding, and a lack of memory shows at once."""
    windows, first = sorted(windows, key=lambda window: -len(window.ids)), 0
    while first < len(windows):
        count = batch_size or max(1, _USUAL_WINDOW // (len(windows[first].ids) - 1))
        yield windows[first : first + count]
        first += count


def _padded(batch: list[_Window], padding: int) -> tuple[torch.Tensor, torch.Tensor]:
    """On the right, where a causal model cannot see it."""
    shape = len(batch), len(batch[0].ids) - 1
    inputs, targets = np.full(shape, padding, np.int64), np.full(shape, _IGNORED, np.int64)
    for row, (ids, scored_before) in enumerate(batch):
        inputs[row, : len(ids) - 1] = ids[:-1]
        targets[row, scored_before : len(ids) - 1] = ids[1 + scored_before :]
    return torch.from_numpy(inputs), torch.from_numpy(targets)


def _logits(model: Any, inputs: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    options: dict[str, Any] = {}
    if isinstance(model, torch.nn.Module):
        inputs = inputs.to(next(model.parameters(), inputs).device)
    if hasattr(model, "prepare_inputs_for_generation"):
        mask = torch.tensor([[1] * n + [0] * (inputs.shape[1] - n) for n in lengths])
        options = models.whole_pass_options(model, mask.to(inputs.device))
    output = model(inputs, **options)
    logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
    if not isinstance(logits, torch.Tensor):
        raise TypeError(f"the model must return a tensor of logits, not {type(logits).__name__}")
    if models.virtual_tokens(model):  # Prompt tuning gives logits for them too.
        logits = logits[:, -inputs.shape[1] :]
    if logits.shape[:-1] != inputs.shape:
        shapes = f"{list(logits.shape)} for ids {list(inputs.shape)}"
        raise ValueError(f"the model must return logits [rows, length, vocabulary], not {shapes}")
    return logits
