"""Chat messages as the ids of a Hugging Face tokenizer's template."""

import functools
import inspect
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from atom_fast._base.extras import import_extra

_TEXT_PARTS = ("text", "input_text", "output_text")
_PROBE = "atomfastprobe"
# The other parameters of `apply_chat_template` choose what it returns, or where the prompt ends.
_OPEN_PARAMETERS = {"tools", "documents", "chat_template", "kwargs"}


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def check_options(tokenizer: Any, options: Mapping[str, Any]) -> None:
    """Refuses an option that is ours to set, and one that the template would pass over."""
    _check_template(tokenizer, options)
    ours = {
        "messages",
        "conversations",
        *inspect.signature(tokenizer.apply_chat_template).parameters,
    }
    if names := sorted(options.keys() & ours - _OPEN_PARAMETERS):
        raise ValueError(
            f"chat_options cannot set {', '.join(names)}: generate reads the prompt itself"
        )
    template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    jinja = import_extra("jinja2", "transformers", "A chat template")
    words = [each[1:] for each in jinja.Environment().lex(template) if each[1] != "whitespace"]
    read = {
        x
        for (_, before), (kind, x) in itertools.pairwise(words)
        if kind == "name" and before != "."
    }
    given = {name for name, value in options.items() if value not in (None, [])}
    if names := sorted(map(str, given - read - {"chat_template"})):
        raise ValueError(
            f"the chat template never reads {', '.join(names)}: remove that from chat_options"
        )


def _check_template(tokenizer: Any, options: Mapping[str, Any]) -> None:
    own = getattr(tokenizer, "chat_template", None)
    if not hasattr(tokenizer, "apply_chat_template") or not (options.get("chat_template") or own):
        raise ValueError("the tokenizer has no chat template, so a prompt cannot be chat messages")


def chat_ids(
    tokenizer: Any, messages: Sequence[Any], options: Mapping[str, Any] | None = None
) -> list[int]:
    """Up to where the answer starts. A last message that is the assistant's is left open."""
    _check_template(tokenizer, options := options or {})
    plain = [_plain(message, f"chat message {number}") for number, message in enumerate(messages)]
    try:
        text = _rendered(tokenizer, list(map(_with_parsed_arguments, plain)), options)
    except TypeError:  # Some templates add the arguments to a string, and so take only JSON text.
        text = _rendered(tokenizer, plain, options)
    text.encode()  # The tokenizer would not name a lone surrogate as the cause.
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _plain(message: Any, name: str) -> dict[str, Any]:
    """With text parts joined into one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise TypeError(f"{name} must be a dict with a role, not {message!r:.60}")
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise ValueError(f"{name} has no content")
    if not isinstance(content, list | tuple):
        return dict(message)
    return {**message, "content": "".join(_text_of(part, name) for part in content)}


def _text_of(part: Any, name: str) -> str:
    is_text = isinstance(part, Mapping) and part.get("type", "text") in _TEXT_PARTS
    if not isinstance(text := part.get("text") if is_text else part, str):
        raise ValueError(f"{name} has the part {part!r:.60}, but only text reaches the model")
    return text


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API gives them as JSON text, which a template would encode once more."""

    def parsed(call: Any) -> Any:
        if not isinstance(call, Mapping):
            return call
        if "function" in call:
            return {**call, "function": parsed(call["function"])}
        if not isinstance(text := call.get("arguments"), str):
            return call
        try:
            return {**call, "arguments": json.loads(text or "{}")}
        except ValueError as error:
            cause = f"the arguments of the tool call {call.get('name')!r:.60} are not JSON"
            raise ValueError(f"{cause}: {error}") from None

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(parsed, calls))} if calls else message


def _rendered(tokenizer: Any, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
    def with_texts(change: Any) -> list[dict[str, Any]]:
        return [
            {**each, "content": change(text)}
            if isinstance(text := each.get("content"), str)
            else each
            for each in messages
        ]

    # The template of a model that also takes images may read only parts, and skip a string.
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False, **options)
    if _PROBE not in render(with_texts(lambda _: _PROBE)):
        messages = with_texts(lambda text: [{"type": "text", "text": text}])
    is_open = messages[-1]["role"] == "assistant"
    return str(render(messages, add_generation_prompt=not is_open, continue_final_message=is_open))
