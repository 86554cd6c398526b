"""Adds words to a model's vocabulary, in memory and for a while."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from atom_fast._adapters.models import last_logits, measured
from atom_fast._adapters.tokenizer_kinds import check_tokenizer, is_id_stream
from atom_fast._adapters.tokenizers import adapted
from atom_fast.scoring._priors import Prior, check_prior, log_frequencies
from atom_fast.scoring._texts import Texts, checked_texts
from atom_fast.scoring._tokenizer import MergingTokenizer

INITS = ("first", "sum", "mean")
MAX_WORDS = 1 << 20


@contextlib.contextmanager
def new_tokens(
    model: Any,
    tokenizer: Any,
    words: Iterable[str],
    init: str = "mean",
    prior: Prior = None,
    *,
    sample: Texts | None = None,
    corpus_tokens: int | None = None,
) -> Iterator[tuple[Any, MergingTokenizer]]:
    """Gives the model with a token for each word, and a tokenizer that merges the words' pieces.

    Args:
        init: a new row is the "first" piece's row, or the "sum" or "mean" of the pieces' rows.
        prior: None, a quantile from 0 to 1 of the existing tokens' priors, or "count".
        sample: texts to count tokens in. "count" needs it, and so does a quantile if the model's
            head has no bias.
        corpus_tokens: the size of the corpus that the sample stands for. By default its own.
    """
    if init not in INITS:
        raise ValueError(f"init must be 'first', 'sum' or 'mean', not {init!r}")
    check_prior(prior)
    embedding, head = _tables(model, tokenizer)
    old_size, pieces = len(embedding.weight), pieces_of(words, tokenizer)
    phrases = list(pieces.values())
    if (highest := max(map(max, phrases))) >= old_size:
        raise ValueError(f"the tokenizer gives the id {highest}, outside the model's {old_size:,}")

    measurements = measured(model, phrases[0])
    tables = list(dict.fromkeys([embedding, *measurements.token_tables.values()]))
    for name, table in measurements.token_tables.items():
        if len(table.weight) != old_size or not _is_plain(table):
            raise TypeError(
                f"new_tokens cannot extend {name}, a second table of tokens: "
                f"it needs {old_size:,} rows, neither quantised nor offloaded"
            )
    scale = measurements.logit_scale
    if prior is not None and not 0 < scale < math.inf:
        raise TypeError("a prior needs a model whose logits rise with the bias of its head")

    biases = np.zeros(len(phrases))
    if head.bias is not None and prior not in (None, "count"):
        biases += np.quantile(head.bias.detach().cpu().double().numpy(), float(prior))
    elif prior is not None:
        old, new = log_frequencies(sample, corpus_tokens, tokenizer, phrases, old_size)
        biases += new if prior == "count" else np.quantile(old, float(prior))
        if head.bias is None:  # Then rows hold the priors, and a new row comes with its pieces'.
            biases -= [old[each[:1] if init == "first" else each].mean() for each in phrases]
        biases /= scale

    with contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.callback(_put_back, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if "save_pretrained" not in vars(model):
            vars(model)["save_pretrained"] = _refuse_to_save
            undo.callback(vars(model).pop, "save_pretrained")
        size = old_size + len(phrases)
        longer: dict[torch.Tensor, torch.nn.Parameter] = {}  # Tied weights stay tied.
        for module, weight in [(head, head.weight), *((each, each.weight) for each in tables)]:
            if weight not in longer:
                longer[weight] = _with_rows(weight, phrases, init)
            replace(module, "weight", longer[weight])
        if head.bias is not None or prior is not None:
            old_biases = head.weight.new_zeros(old_size) if head.bias is None else head.bias
            replace(head, "bias", _extended(old_biases, torch.from_numpy(biases)))
        replace(head, "out_features", size)
        for table in tables:
            replace(table, "num_embeddings", size)
        for owner in (model.config.get_text_config(), *model.modules()):
            if getattr(owner, "vocab_size", None) == old_size:
                replace(owner, "vocab_size", size)
        try:
            last_logits(model, [phrases[0][0], size - 1])
        except (IndexError, RuntimeError) as error:
            raise TypeError(
                f"new_tokens cannot extend a {type(model).__name__}: it keeps something for each "
                f"token beside its embeddings and head ({error})"
            ) from error
        yield model, MergingTokenizer(tokenizer, pieces, old_size)


def sign_code(row: torch.Tensor, mean: torch.Tensor, projection: torch.Tensor) -> torch.Tensor:
    """sign((row - mean) @ projection), with 0 as +1, for a table that holds sign codes.

    `row` is `[..., width]`, `mean` is `[width]` and `projection` is `[width, bits]`. The result is
    `[..., bits]`, of `row`'s type if that is floating.
    """
    row = torch.as_tensor(row)
    mean, projection = (torch.as_tensor(each, device=row.device) for each in (mean, projection))
    if projection.ndim != 2 or not row.shape[-1:] == mean.shape == projection.shape[:1]:
        found = ", ".join(str(list(each.shape)) for each in (row, mean, projection))
        raise ValueError(f"shapes must be [..., width], [width] and [width, bits], not {found}")
    # In half precision, rounding would flip signs.
    exact = torch.float64 if row.dtype == torch.float64 else torch.float32
    projected = (row.detach().to(exact) - mean.to(exact)) @ projection.to(exact)
    if projected.isnan().any():
        raise ValueError("the projection gives NaN, which has no sign")
    return torch.where(projected >= 0, 1, -1).to(row.dtype if row.is_floating_point() else exact)


def pieces_of(words: Iterable[str], tokenizer: Any) -> dict[str, list[int]]:
    """For each word, once, the ids that it has after a blank in running text."""
    if isinstance(words, str):
        raise TypeError("words must be a list of words, not one str")
    listed = [word.replace("\ufeff", "") if isinstance(word, str) else word for word in words]
    if not 0 < len(listed) <= MAX_WORDS:
        raise ValueError(f"there must be 1 to {MAX_WORDS:,} words, not {len(listed):,}")
    for index, word in enumerate(listed):
        if isinstance(word, str) and not word.strip():
            raise ValueError(f"words[{index}] is empty")
    ids_of = adapted(tokenizer).text_ids
    # At the very start of a text, some tokenizers add a blank of their own.
    lead, pieces = ids_of("a").tolist(), {}
    for word in dict.fromkeys(word.strip() for _, word in checked_texts(listed, "words")):
        ids = ids_of(f"a {word}").tolist()
        ids = ids[len(lead) :] if ids[: len(lead)] == lead else ids_of(f" {word}").tolist()
        if not ids or tokenizer.unk_token_id in ids:
            raise ValueError(f"the tokenizer cannot spell the word {word!r:.80}")
        if len(ids) == 1:
            raise ValueError(f"the word {word!r:.80} is already one token, {ids[0]}")
        pieces[word] = ids
    return pieces


def _tables(model: Any, tokenizer: Any) -> tuple[torch.nn.Embedding, torch.nn.Linear]:
    check_tokenizer(tokenizer)
    if is_id_stream(tokenizer) or not hasattr(model, "get_output_embeddings"):
        raise TypeError("new_tokens needs a Hugging Face causal model and its tokenizer")
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not (
        isinstance(embedding, torch.nn.Embedding)
        and isinstance(head, torch.nn.Linear)
        and _is_plain(embedding)
        and _is_plain(head)
        and len(embedding.weight) == len(head.weight)
    ):
        raise TypeError(
            "new_tokens needs an embedding and a linear head with as many rows, "
            "neither quantised nor offloaded"
        )
    return embedding, head


def _put_back(owner: Any, name: str, old: Any) -> None:
    new = getattr(owner, name)
    if isinstance(old, torch.Tensor) and (old.dtype, old.device) != (new.dtype, new.device):
        old.data = old.data.to(new)  # The model was cast or moved inside the block.
    setattr(owner, name, old)


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "a model cannot be saved inside new_tokens, as it would load without the new words' "
        "tokenizer and priors: save it after the block"
    )


def _is_plain(table: torch.nn.Embedding | torch.nn.Linear) -> bool:
    return table.weight.is_floating_point() and not table.weight.is_meta


def _with_rows(table: torch.Tensor, phrases: list[list[int]], init: str) -> torch.nn.Parameter:
    rows = []
    for ids in phrases:
        pieces = table.detach()[ids].to(torch.promote_types(table.dtype, torch.float32))
        rows.append(pieces[0] if init == "first" else getattr(pieces, init)(dim=0))
    return _extended(table, torch.stack(rows))


def _extended(old: torch.Tensor, new: torch.Tensor) -> torch.nn.Parameter:
    joined = torch.cat([old.detach(), new.to(old.dtype).to(old.device)])
    return torch.nn.Parameter(joined, old.requires_grad)
