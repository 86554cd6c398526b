"""Prompts as the ids that the model reads."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from atom_fast._adapters.chats import chat_ids, check_options, is_chat
from atom_fast._adapters.drivers import Driver
from atom_fast._adapters.tokenizers import adapted
from atom_fast._contract.checks import MAX_VOCAB

Chat = Sequence[Mapping[str, Any]]
Prompts = str | Chat | Sequence[str | Chat | Sequence[int] | torch.Tensor] | Mapping[str, Any]

# What a tokenizer may return beside the ids, and no model reads.
_NOTES = {"length", "offset_mapping", "special_tokens_mask"}


class Prompt(NamedTuple):
    ids: list[int]
    is_chat: bool = False


def encode_prompts(
    driver: Driver, tokenizer: Any, prompts: Prompts, chat_options: Mapping[str, Any] | None = None
) -> list[Prompt]:
    if not isinstance(chat_options, Mapping | None):
        raise TypeError(f"chat_options must be a dict, not {type(chat_options).__name__}")
    if not isinstance(prompts, Iterable):
        raise TypeError(f"prompts must be a text, a chat or a list, not {type(prompts).__name__}")
    if isinstance(prompts, Mapping):
        encoded = list(map(Prompt, _unpadded(prompts)))
        bare = [ids for ids, _ in encoded] if prompts.get("attention_mask") is None else []
    else:
        listed = [prompts] if isinstance(prompts, str) or is_chat(prompts) else list(prompts)
        if chat_options and any(map(is_chat, listed)):
            check_options(tokenizer, chat_options)
        encoded = [Prompt(_ids_of(each, tokenizer, chat_options), is_chat(each)) for each in listed]
        pairs = zip(listed, encoded, strict=True)
        bare = [ids for each, (ids, chat) in pairs if not chat and not isinstance(each, str)]
    if chat_options and encoded and not any(each.is_chat for each in encoded):
        raise ValueError(
            "chat_options go to the chat template, but no prompt is a list of messages"
        )
    _refuse_padding(bare, getattr(tokenizer, "pad_token_id", getattr(tokenizer, "pad_id", None)))
    known, context = driver.known_tokens, driver.context
    for row, (ids, _) in enumerate(encoded):
        if not ids:
            if driver.bos_id is None:
                raise ValueError(f"prompt {row} is empty, and the model has no BOS to start from")
            ids.append(driver.bos_id)
        if context is not None and len(ids) > context:
            sizes = f"{len(ids):,} tokens, and the model's context holds {context:,}"
            raise ValueError(f"prompt {row} is too long: it has {sizes}")
        if strays := [token for token in ids if not 0 <= token < (known or MAX_VOCAB)]:
            held = f"the model's {known:,}" if known else "any vocabulary"
            raise ValueError(f"prompt {row} has the id {strays[0]}, outside {held}")
    return encoded


def _ids_of(prompt: Any, tokenizer: Any, chat_options: Mapping[str, Any] | None) -> list[int]:
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"a prompt is not valid Unicode at character {error.start}") from None
        return adapted(tokenizer).prompt_ids(prompt)
    if is_chat(prompt):
        return chat_ids(tokenizer, prompt, chat_options)
    if isinstance(prompt, bytes | bytearray):
        raise TypeError("each prompt must be a str, a chat or a list of ids, not bytes")
    try:
        return _integers(prompt)
    except TypeError:
        kinds = "a str, a chat or a list of ids"
        raise TypeError(f"each prompt must be {kinds}, not {prompt!r:.60}") from None


def _integers(row: Any) -> list[int]:
    return list(map(operator.index, row.tolist() if hasattr(row, "tolist") else row))


def _unpadded(encoding: Mapping[str, Any]) -> list[list[int]]:
    """The rows of what a tokenizer returns, less what its mask hides."""
    if "input_ids" not in encoding:
        advice = ". A chat is a list of messages" * ("role" in encoding)
        raise TypeError(f"a mapping of prompts must hold input_ids, as a tokenizer's does{advice}")
    for name in encoding.keys() - _NOTES - {"input_ids", "attention_mask"}:
        if not name.endswith("token_type_ids") or any(map(any, _table(encoding, name))):
            raise ValueError(f"prompts holds {name!r}, but only ids and their mask reach the model")
    rows = _table(encoding, "input_ids")
    if encoding.get("attention_mask") is None:
        return rows
    masks = _table(encoding, "attention_mask")
    if list(map(len, masks)) != list(map(len, rows)):
        raise ValueError("attention_mask must have the shape of input_ids")
    if not set(itertools.chain(*masks)) <= {0, 1}:
        raise ValueError("attention_mask must hold only 0 and 1")
    return list(map(list, map(itertools.compress, rows, masks)))


def _table(encoding: Mapping[str, Any], name: str) -> list[list[int]]:
    """For a single text, a tokenizer returns one row with no list around it."""
    values = encoding[name]
    try:
        rows = values.tolist() if hasattr(values, "tolist") else list(values)
        is_one_row = not rows or isinstance(rows[0], int)
        return list(map(_integers, [rows] if is_one_row else rows))
    except TypeError:
        raise TypeError(f"{name} must be integers [rows, length], not {values!r:.60}") from None


def _refuse_padding(rows: list[list[int]], pad: int | None) -> None:
    """The pad is often BOS or EOS too, so a single one counts only where it evens rows out."""
    is_table = len(set(map(len, rows))) == 1
    for side in (iter, reversed):
        runs = {len(list(itertools.takewhile(lambda x: x == pad, side(ids)))) for ids in rows}
        if max(runs, default=0) > 1 or (is_table and len(runs) > 1):
            raise ValueError(
                f"the prompts look padded with the id {pad}: pass all that the tokenizer returned, "
                'or {"input_ids": ..., "attention_mask": ...} with a 1 for each id to be read'
            )
