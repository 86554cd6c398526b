"""The demo's second half: a decode loop through the fused sampler."""

import importlib.util
import textwrap
from collections.abc import Callable, Sequence

import click
import torch

from atom_fast import _native
from atom_fast.cli import _report as report
from atom_fast.cli._agreement import matching_tokens
from atom_fast.cli._demo_models import LanguageModel, best_model
from atom_fast.cli._spans import escape
from atom_fast.cli._torch_sampler import TorchSampler
from atom_fast.sampling import Sampler, SamplingParams


def show_sampler(text: bytes) -> bool:
    """Returns whether every token was the reference's."""
    on_gpu = torch.cuda.is_available() and importlib.util.find_spec("triton") is not None
    device = torch.device("cuda" if on_gpu else "cpu")
    path = f"Triton, {torch.cuda.get_device_name()}" if on_gpu else f"C++, {_native.active_isa()}"
    report.heading("Sampler", path)
    model = best_model(text, device)
    params, size = model.params, model.vocab_size
    report.line("model", f"{model.name}, {size:,} logits")
    report.line(
        "settings",
        f"ban window {params.ban_window}, frequency penalty {params.frequency_penalty}, "
        f"top-k {params.top_k}, temperature {params.temperature}",
    )

    logits, tokens = _decode(model, Sampler(params, size, device=device))
    _show_text(model.text(model.prompt + torch.cat(tokens).tolist()))
    reference = Sampler(params, size, backend="reference")
    agreed = report.agreement("agreement", *matching_tokens(reference, logits, tokens), "tokens")

    fused, unfused = _seconds_a_token(params, logits)
    report.line("fused step", f"{fused * 1e6:,.1f} us a token")
    report.line("same in torch calls", f"{unfused * 1e6:,.1f} us a token")
    report.line("speed-up", f"{unfused / fused:,.1f}x, for sampling alone")
    return agreed


@torch.inference_mode()
def _decode(
    model: LanguageModel, sampler: Sampler
) -> tuple[Sequence[torch.Tensor], list[torch.Tensor]]:
    logits, tokens = [], []
    unread = model.prompt
    for _ in range(model.new_tokens):
        logits.append(model.read(unread))
        tokens.append(sampler.step(logits[-1]))
        unread = tokens[-1].tolist()
        sampler.check()
    return logits, tokens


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
        return report.best_seconds(
            lambda: replay(Sampler(params, size, device=device).step),
            lambda: replay(TorchSampler(params, size, device).step),
            rounds=4,
        )

    # On a busy machine torch's threads wait for each other, which would flatter the fused step.
    usual = torch.get_num_threads()
    return [
        min(times) / len(logits) for times in zip(on_threads(1), on_threads(usual), strict=True)
    ]


def _show_text(text: bytes) -> None:
    click.echo()
    for paragraph in filter(None, text.split(b"\n")):
        click.echo(textwrap.indent(textwrap.fill(escape(paragraph), 76), "    "))
    click.echo()
