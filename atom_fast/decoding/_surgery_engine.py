"""What surgery does to a recurrent engine: every read and write of its state is here."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

_MIN_GATE_TEMPERATURE = 3.0
_THOUGHT_DECAY = 0.9


class Patient:
    """An engine, and the CPU generator whose noise goes into it, the same on any device."""

    def __init__(self, engine: Any, generator: torch.Generator) -> None:
        for name in ("eval", "reset_thought", "tick", "blocks"):
            if not hasattr(engine, name):
                raise TypeError(f"engine must have {name}, which {type(engine).__name__} lacks")
        self._engine = engine
        self._generator = generator

    @contextlib.contextmanager
    def prepared(self, seed: int | None) -> Iterator[None]:
        """Starts the engine afresh. `seed` is for what it draws from torch's global generators."""
        engine = self._engine
        with contextlib.ExitStack() as undo:
            # Not inference mode, whose tensors would leave the engine unfit for training.
            undo.enter_context(torch.no_grad())
            if seed is not None:
                for device in {torch.device("cpu"), *(each.device for each in self._tensors())}:
                    undo.enter_context(_seeded(device, seed))
            engine.eval()
            # Undone last to first, so a gate that blocks share ends with its first value.
            for block in engine.blocks:
                gate = getattr(block, "moe", None)
                if (old := getattr(gate, "temperature", None)) is not None:
                    undo.callback(_put, gate, "temperature", _contents(old))
                    _put(gate, "temperature", _raised(old))
            for block, phases in self._parts("kuramoto_phases"):
                if isinstance(phases, torch.nn.Parameter):  # Learned, so not ours to scramble.
                    undo.callback(_put, block, "kuramoto_phases", phases.data)
                    phases.data = phases.data.clone()
            engine.reset_thought(1)
            if not isinstance(getattr(engine, "thought_state", None), torch.Tensor):
                raise TypeError("engine.thought_state must be a tensor after reset_thought(1)")
            yield

    def tick(self, token: int) -> torch.Tensor:
        """Returns the logits, `[1, V]`."""
        result = self._engine.tick(torch.tensor([token], device=next(self._tensors()).device))
        logits = result[0] if isinstance(result, tuple | list) and result else None
        if not isinstance(logits, torch.Tensor) or not logits.is_floating_point():
            raise TypeError("engine.tick must return a pair that starts with floating-point logits")
        if logits.ndim != 2 or len(logits) != 1:
            raise ValueError(f"engine.tick must give logits [1, V], not {list(logits.shape)}")
        return logits

    def shake(self, phase_noise: float, thought_noise: float) -> None:
        for block, phases in self._parts("kuramoto_phases"):
            moved = phases + phase_noise * self._noise(phases)
            _put(block, "kuramoto_phases", moved % math.tau)
        thought = self._engine.thought_state
        thought = _THOUGHT_DECAY * thought + thought_noise * self._noise(thought)
        _put(self._engine, "thought_state", thought)

    def redraw_phases(self) -> None:
        for block, phases in self._parts("kuramoto_phases"):
            turns = torch.rand(phases.shape, generator=self._generator, device="cpu")
            _put(block, "kuramoto_phases", (math.tau * turns).to(phases))

    def zero_attention(self) -> None:
        for name in ("attn_S", "attn_z"):
            for block, carry in self._parts(name):
                _put(block, name, torch.zeros_like(carry))

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)

    def _parts(self, name: str) -> Iterator[tuple[Any, torch.Tensor]]:
        """Looked up each time, because a tick may create or replace them."""
        for block in self._engine.blocks:
            if (part := getattr(block, name, None)) is not None:
                yield block, part

    def _tensors(self) -> Iterator[torch.Tensor]:
        """The first is where tokens go: in a module it is, as a rule, the embedding."""
        if isinstance(self._engine, torch.nn.Module):
            yield from self._engine.parameters()
        if isinstance(thought := getattr(self._engine, "thought_state", None), torch.Tensor):
            yield thought


def _raised(temperature: Any) -> Any:
    if isinstance(temperature, torch.Tensor):
        return temperature.clamp(min=_MIN_GATE_TEMPERATURE).to(temperature)
    return max(temperature, _MIN_GATE_TEMPERATURE)


def _contents(value: Any) -> Any:
    return value.data if isinstance(value, torch.nn.Parameter) else value


def _put(owner: Any, name: str, value: Any) -> None:
    """Never writes into the old tensor. A parameter stays the object that its optimizer knows."""
    if isinstance(old := getattr(owner, name), torch.nn.Parameter):
        old.data = value
    else:
        setattr(owner, name, value)


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """For one device: `torch.manual_seed` would reseed them all."""
    module, where = (
        (torch, ()) if device.type == "cpu" else (torch.get_device_module(device), (device,))
    )
    before = module.get_rng_state(*where)
    module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), *where)
    try:
        yield
    finally:
        module.set_rng_state(before, *where)
