"""The call of transformers' `model.generate` that is running now. Only this file reads its frames.

No hook tells a logits processor which call it serves, and a `custom_generate` is not handed the
streamer, the assistant or the tokenizer. A variable that is missing here is an error.
"""

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch


def current_call() -> "GenerateCall | None":
    """None outside `model.generate`. An assistant's own call belongs to the one that it serves."""
    if (transformers := sys.modules.get("transformers")) is None:
        return None
    wanted = (transformers.GenerationMixin.__module__, "generate")
    loop = sys._getframe()
    for frame, _ in traceback.walk_stack(loop):
        is_generate = (frame.f_globals.get("__name__"), frame.f_code.co_name) == wanted
        if is_generate and not _variable(frame, "generation_config").is_assistant:
            return GenerateCall(frame, loop)
        loop = frame
    return None


def call_identity() -> object:
    """One object throughout a `model.generate` call, and None outside. Compare it with `is`."""
    call = current_call()
    return call and call.config


class GenerateCall:
    """Do not keep one: it holds the frames of `generate` and of its loop, and so the cache."""

    def __init__(self, frame: FrameType, loop: FrameType) -> None:
        self._frame, self._loop = frame, loop
        self.config = self.argument("generation_config")  # Each call has made its own copy.

    def argument(self, name: str) -> Any:
        """One of the parameters that `generate` names."""
        return _variable(self._frame, name)

    def keywords(self) -> dict[str, Any]:
        """The caller's other keywords, with none of the inputs that transformers adds."""
        # `generate` has removed the tokenizers from its keywords, but its decorator has a copy.
        whole = _variable(self._frame.f_back or self._frame, "kwargs")
        if whole is (left := self.argument("kwargs")) or not whole.keys() >= left.keys():
            raise _moved("the keywords", self._frame)
        return {**left, **{name: whole.get(name) for name in ("tokenizer", "assistant_tokenizer")}}

    def prompt_mask(self) -> torch.Tensor | None:
        """The attention mask, given or inferred, unless it is an encoder's."""
        if self.argument("self").config.is_encoder_decoder:
            return None
        mask: torch.Tensor | None = _variable(self._frame, "model_kwargs").get("attention_mask")
        return mask

    def end_tokens(self) -> list[int]:
        ends = self.config.eos_token_id
        return [] if ends is None else torch.as_tensor(ends).flatten().tolist()

    def is_assisted(self) -> bool:
        mode = self.config.get_generation_mode(self.argument("assistant_model"))
        return bool(mode == "assisted_generation")

    def running_rows(self) -> list[bool] | None:
        """Which rows have yet to finish. None if the loop is a model's own or the caller's."""
        if self._loop.f_globals is not self._frame.f_globals:
            return None
        return list(map(bool, _variable(self._loop, "unfinished_sequences").tolist()))

    def after_each_step(self, look: Callable[[torch.Tensor], None]) -> None:
        """Shows `look` the ids that the loop has kept, through a criterion that stops nothing."""

        def criterion(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            # Some releases also ask about drafts. To keep `self` here would keep the cache alive.
            if call := current_call():
                look(_variable(call._loop, "input_ids"))
            return ids.new_zeros(len(ids), dtype=torch.bool)

        _variable(self._loop, "stopping_criteria").append(criterion)


def _variable(frame: FrameType, name: str) -> Any:
    try:
        return frame.f_locals[name]
    except KeyError:
        raise _moved(repr(name), frame) from None


def _moved(what: str, frame: FrameType) -> RuntimeError:
    return RuntimeError(
        f"atom_fast cannot find {what} in {frame.f_code.co_name} of transformers "
        f"{sys.modules['transformers'].__version__}: upgrade atom_fast, or use atom_fast.generate"
    )
