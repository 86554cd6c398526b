"""The two halves of `atom-fast demo`: a text's spans, and a model's tokens."""

import contextlib
import importlib.util
import textwrap
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from numpy.typing import NDArray

from atom_fast import _native, reference
from atom_fast._adapters import hub
from atom_fast.atoms import Atomizer, AtomTokenizer
from atom_fast.cli import _display as display
from atom_fast.cli._checks import matching_packets, matching_tokens
from atom_fast.decoding import generate
from atom_fast.sampling import Sampler, SamplingParams

_SHOWN_PACKETS = 12
_COMPARED_BYTES = 30_000  # The reference is too slow for a whole text.

HUB_PARAMS = SamplingParams(
    ban_window=20, frequency_penalty=1.2, top_k=150, temperature=1.15, seed=0
)
# No language can be spelled with its last 20 bytes banned.
NGRAM_PARAMS = SamplingParams(frequency_penalty=0.02, top_k=150, temperature=0.8, seed=0)


class _Setup(NamedTuple):
    """What the second half decodes from, and how."""

    name: str
    model: Any
    vocab_size: int
    tokenizer: Any
    params: SamplingParams
    prompt: list[int]
    new_tokens: int
    text_of: Callable[[list[int]], bytes]


def show_atomizer(source: str, text: bytes) -> bool:
    """Returns whether every packet was the reference's."""
    display.heading("Atomizer", f"C++, {_native.active_isa()}")
    atomizer = Atomizer()
    display.line("text", f"{source}, {len(text):,} bytes in {len(atomizer.segment(text)):,} spans")

    excerpt = text[:_COMPARED_BYTES]
    found = atomizer.atomize(excerpt)
    click.echo()
    for packet in found[:_SHOWN_PACKETS]:
        click.echo(display.span_line(packet))
    click.echo()

    oracle = reference.Atomizer()
    agreed = display.agreement(
        "agreement", *matching_packets(found, oracle.encode_bytes(excerpt)), "packets"
    )
    compiled, plain = _best_seconds(
        lambda: atomizer.atomize(excerpt), lambda: oracle.encode_bytes(excerpt), rounds=3
    )
    display.line("atomize", f"{len(excerpt) / compiled / 1e6:,.2f} MB/s")
    display.line("Python reference", f"{len(excerpt) / plain / 1e6:,.2f} MB/s")
    display.line(
        "speed-up", f"{plain / compiled:,.0f}x, with features, on the first {len(excerpt):,} bytes"
    )
    return agreed


def show_sampler(text: bytes) -> bool:
    """Returns whether every token was the reference's."""
    on_gpu = torch.cuda.is_available() and importlib.util.find_spec("triton") is not None
    device = torch.device("cuda" if on_gpu else "cpu")
    path = f"Triton, {torch.cuda.get_device_name()}" if on_gpu else f"C++, {_native.active_isa()}"
    display.heading("Sampler", path)
    setup = _best_setup(text, device)
    params, size = setup.params, setup.vocab_size
    display.line("model", f"{setup.name}, {size:,} logits")
    display.line(
        "settings",
        f"ban window {params.ban_window}, frequency penalty {params.frequency_penalty}, "
        f"top-k {params.top_k}, temperature {params.temperature}",
    )

    logits, tokens = _decode(setup)
    _show_text(setup.text_of(setup.prompt + tokens))
    reference = Sampler(params, size, backend="reference")
    matching = matching_tokens(reference, logits, torch.tensor(tokens)[:, None].unbind())
    agreed = display.agreement("agreement", *matching, "tokens")

    fused, unfused = _seconds_a_token(params, logits)
    display.line("fused step", f"{fused * 1e6:,.1f} us a token")
    display.line("same in torch calls", f"{unfused * 1e6:,.1f} us a token")
    display.line("speed-up", f"{unfused / fused:,.1f}x, for sampling alone")
    return agreed


def _decode(setup: _Setup) -> tuple[list[torch.Tensor], list[int]]:
    """The `[1, vocab_size]` logits of each step, and the token that was drawn from them."""
    with contextlib.ExitStack() as undo:
        if isinstance(setup.model, ByteNgramModel):
            logits = setup.model.given
        else:
            logits = []
            undo.enter_context(
                setup.model.register_forward_hook(
                    lambda _model, _inputs, output: logits.append(output.logits[:, -1])
                )
            )
        (completion,) = generate(
            setup.model,
            setup.tokenizer,
            [setup.prompt],
            setup.params,
            max_new_tokens=setup.new_tokens,
        )
    return logits, completion.tokens


def _seconds_a_token(params: SamplingParams, logits: Sequence[torch.Tensor]) -> list[float]:
    """Of the fused step and of the torch calls, each on the thread count that suits it better."""
    size, device = logits[0].shape[1], logits[0].device

    def replay(step: Callable[[torch.Tensor], object]) -> None:
        for step_logits in logits:
            step(step_logits)
        if device.type == "cuda":
            torch.cuda.synchronize()

    def on_threads(count: int) -> list[float]:
        torch.set_num_threads(count)
        return _best_seconds(
            lambda: replay(Sampler(params, size, device=device).step),
            lambda: replay(TorchSampler(params, size, device).step),
            rounds=4,
        )

    # On a busy machine torch's threads wait for each other, which would flatter the fused step.
    usual = torch.get_num_threads()
    return [
        min(times) / len(logits) for times in zip(on_threads(1), on_threads(usual), strict=True)
    ]


def _best_seconds(*contenders: Callable[[], object], rounds: int) -> list[float]:
    """The shortest time of each. They take turns, so a busy spell slows them alike."""
    best = [float("inf")] * len(contenders)
    for _ in range(rounds):
        for index, contender in enumerate(contenders):
            start = time.perf_counter()
            contender()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def _show_text(text: bytes) -> None:
    click.echo()
    for paragraph in filter(None, text.split(b"\n")):
        click.echo(textwrap.indent(textwrap.fill(display.escape(paragraph), 76), "    "))
    click.echo()


def _best_setup(text: bytes, device: torch.device) -> _Setup:
    try:
        return _hub_setup(device)
    except (ImportError, hub.DamagedCache) as error:
        display.line("note", str(error))
    except hub.HubUnreachable as error:
        display.line("note", f"the Hugging Face hub cannot be reached: {error}")
    text = b" ".join(text.split()) or text  # Indentation would fill the output.
    return _Setup(
        "a byte n-gram model of the text",
        ByteNgramModel(text, device),
        ByteNgramModel.vocab_size,
        AtomTokenizer(),  # Its first 256 ids are the bytes.
        NGRAM_PARAMS,
        prompt=list(text[:16]),
        new_tokens=200,
        text_of=bytes,
    )


def _hub_setup(device: torch.device) -> _Setup:
    hub.hide_loading_bar()
    model, tokenizer = hub.load_model()
    return _Setup(
        hub.MODEL,
        model.to(device),
        model.config.vocab_size,
        tokenizer,
        HUB_PARAMS,
        prompt=tokenizer.encode("The history of the printing press"),
        new_tokens=64,
        text_of=lambda tokens: str(tokenizer.decode(tokens)).encode(),
    )


class ByteNgramModel:
    """Mixes what followed the last 0 to 6 bytes in the text, trusting longer matches more.

    It is a stateful model, whose state is the last bytes of each row.
    """

    vocab_size = 256
    _LONGEST_CONTEXT = 6

    def __init__(self, text: bytes, device: torch.device) -> None:
        self.device = device
        self.given: list[torch.Tensor] = []  # The logits of every call, for the demo to replay.
        self._bytes = np.frombuffer(text, np.uint8)
        self._recent = torch.zeros(0, 0, dtype=torch.int64, device=device)

    def start(self, ids: torch.Tensor) -> torch.Tensor:
        """From `[rows, length]` ids, the `[rows, 256]` logits of the next byte."""
        self._recent = ids[:, :0]
        return self.push(ids)

    def push(self, ids: torch.Tensor) -> torch.Tensor:
        self._recent = torch.cat([self._recent, ids], dim=1)[:, -self._LONGEST_CONTEXT :]
        mixtures = [self._mixture(context) for context in self._recent.tolist()]
        self.given.append(torch.tensor(np.log(mixtures), dtype=torch.float32, device=self.device))
        return self.given[-1]

    def _mixture(self, context: list[int]) -> NDArray[np.float64]:
        size = self.vocab_size
        mixture = np.full(size, 1 / size)
        followers = np.arange(len(self._bytes))
        for length in range(len(context) + 1):
            if length:
                followers = followers[followers >= length]
                followers = followers[self._bytes[followers - length] == context[-length]]
            counts = np.bincount(self._bytes[followers], minlength=size)
            mixture = (counts + mixture) / (len(followers) + 1)
        return mixture


class TorchSampler:
    """The demo's stages as a careful user would write them in torch calls, to be timed against.

    One row, with a frequency penalty, a ban window, top-k and a temperature.
    """

    def __init__(self, params: SamplingParams, vocab_size: int, device: torch.device) -> None:
        self._params = params
        self._counts = torch.zeros(vocab_size, device=device)
        self._one = torch.ones(1, device=device)
        self._recent = torch.zeros(0, dtype=torch.int64, device=device)

    def candidates(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The k best tokens and their probabilities. Top-k goes first, so the softmax is short."""
        params = self._params
        scores = torch.sub(logits[0], self._counts, alpha=params.frequency_penalty)
        if params.ban_window:
            scores.index_fill_(0, self._recent, -torch.inf)
        best, tokens = scores.topk(params.top_k, sorted=False)
        return tokens, torch.softmax(best / params.temperature, 0)

    def step(self, logits: torch.Tensor) -> torch.Tensor:
        tokens, probabilities = self.candidates(logits)
        token = tokens[torch.multinomial(probabilities, 1)]
        self._counts.index_add_(0, token, self._one)
        if window := self._params.ban_window:
            self._recent = torch.cat([self._recent, token])[-window:]
        return token
