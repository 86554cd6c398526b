"""Chat messages as the ids of a Hugging Face tokenizer's template."""

from collections.abc import Mapping, Sequence
from typing import Any


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def chat_ids(tokenizer: Any, messages: Sequence[Any]) -> list[int]:
    """Up to where the answer starts. A last message that is the assistant's is left open."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("the tokenizer has no chat template, so a prompt cannot be chat messages")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise TypeError(
                f"chat message {number} must be a dict with a role, not {message!r:.60}"
            )
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f"chat message {number} has no content")
    is_open = messages[-1]["role"] == "assistant"
    text = tokenizer.apply_chat_template(
        list(map(dict, messages)),
        add_generation_prompt=not is_open,
        continue_final_message=is_open,
        tokenize=False,
    )
    text.encode()  # The tokenizer would not name a lone surrogate as the cause.
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
