"""Other samplers on the same inputs, in CUDA graphs too."""

from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.device import DEVICE, graph_time, sized
from benchmarks.gpu.workloads import BY_FILTER, MAIN, TIMED, Step, Workload
from benchmarks.peers import PeerUnavailable, TransformersChain

SAMPLED = [each for each in sized(TIMED, MAIN) if each.recipe != "greedy"]


def transformers_step(workload: Workload) -> Step:
    rows, vocab_size = workload.shape
    history = torch.tensor([workload.history] * rows, device=DEVICE)
    try:
        chain = TransformersChain(workload.params[0], vocab_size, history)
    except PeerUnavailable as error:
        pytest.skip(str(error))
    # It breaks ties differently, so it is checked in float32 and on rows that have few.
    if workload.kind != "all equal":
        (batch,) = replace(workload, dtype=torch.float32).batches(1)
        ours = workload.sampler().probabilities(*batch)
        # Its float32 sums move top-p's edge a little.
        assert (chain.probabilities(*batch) - ours).abs().sum(1).median() < 2e-3
    return chain.step


def measure(results, workload: Workload, label: str, step: Step) -> None:
    results.time(workload.table, str(workload), label, graph_time(workload.calls(step)))


@pytest.mark.parametrize("workload", SAMPLED, ids=str)
def test_transformers(results, workload):
    measure(results, workload, "transformers", transformers_step(workload))


@pytest.mark.parametrize("workload", MAIN, ids=str)
def test_flashinfer(results, workload):
    """Its filters alone: it has no masks or penalties."""
    sampling, params = pytest.importorskip("flashinfer.sampling"), workload.params[0]

    def step(logits: torch.Tensor, _: torch.Tensor | None) -> torch.Tensor:
        if params.top_k:
            draw = sampling.top_k_top_p_sampling_from_logits
            return draw(logits.float(), params.top_k, params.top_p)
        return sampling.top_p_sampling_from_probs(logits.softmax(1, torch.float32), params.top_p)

    measure(results, workload, "FlashInfer", step)


@pytest.mark.parametrize("workload", [each for each in MAIN if each.table == BY_FILTER], ids=str)
def test_compiled(results, workload):
    from torch._inductor.exc import InductorError  # Slow to import.

    torch.compiler.reset()
    backend = sized("inductor", "eager")
    step = torch.compile(transformers_step(workload), dynamic=False, backend=backend)
    try:
        step(*workload.batches(1)[0])
    except InductorError as error:  # torch 2.11 fails on this chain at 256 rows.
        pytest.skip(f"torch.compile failed: {error}")
    measure(results, workload, "torch.compile", step)
