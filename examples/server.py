"""Answers OpenAI-style requests with continuous batching: a row that ends is refilled at once.

The model is a small untrained one over bytes, so this runs anywhere and writes nonsense.
"""

import dataclasses
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from atom_fast import Sampler, SamplingParams

Json = dict[str, Any]
VOCAB_SIZE, EOS, WIDTH, MAX_TOP, MAX_N = 257, 256, 32, 20, 128
# `from_openai` leaves these to the server, and this one does not have them.
NOT_SERVED = ("stop", "response_format", "tools", "ignore_eos", "stream", "echo", "suffix")
GRAMMARS = ("grammar", "structured_outputs", "guided_")


@dataclasses.dataclass
class Job:
    """One of a request's n completions."""

    params: SamplingParams
    prompt: list[int]
    max_tokens: int
    top: int | None  # None if the request wants no log-probabilities.
    choice: Json


def count(request: Json, name: str, default: int, low: int, high: int) -> int:
    value = default if request.get(name) is None else request[name]
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}")
    return value


def jobs_of(request: Json) -> list[Job]:
    params = SamplingParams.from_openai(request)
    asked = [name for name, value in request.items() if value]
    if unserved := [name for name in asked if name in NOT_SERVED or name.startswith(GRAMMARS)]:
        raise ValueError(f"this server has no {', '.join(unserved)}")
    if not isinstance(request.get("prompt"), str):
        raise TypeError("prompt must be a string")
    params = dataclasses.replace(params, stop_tokens=[*params.stop_tokens, EOS])
    Sampler(params, VOCAB_SIZE)  # Refuses ids past the vocabulary before the request is queued.
    prompt, limit = list(request["prompt"].encode()), count(request, "max_tokens", 16, 1, 4096)
    limit = count(request, "max_completion_tokens", limit, 1, 4096)
    # The chat API's `logprobs` is a flag, and the completions API's is the count itself.
    name = "top_logprobs" if (wanted := request.get("logprobs")) is True else "logprobs"
    top = None if wanted is None or wanted is False else count(request, name, 0, 0, MAX_TOP)
    return [
        Job(params, prompt, limit, top, {"index": index, "tokens": [], "logprobs": []})
        for index in range(count(request, "n", 1, 1, MAX_N))
    ]


@torch.no_grad()
def serve(requests: Iterable[Json], rows: int = 4) -> list[Json]:
    torch.manual_seed(0)
    embed, cell = torch.nn.Embedding(VOCAB_SIZE, WIDTH), torch.nn.GRUCell(WIDTH, WIDTH)
    head, hidden = torch.nn.Linear(WIDTH, VOCAB_SIZE), torch.zeros(rows, WIDTH)
    sampler = Sampler(SamplingParams(), VOCAB_SIZE, rows=rows, strict=False)
    responses: list[Json] = []
    waiting: deque[Job] = deque()
    for request in requests:
        try:
            waiting += (jobs := jobs_of(request))
            responses.append({"choices": [job.choice for job in jobs]})
        except (ValueError, TypeError) as error:
            responses.append({"error": str(error)})

    running: dict[int, Job] = {}
    while waiting or running:
        for row in [row for row in range(rows) if row not in running][: len(waiting)]:
            job = running[row] = waiting.popleft()
            # The stream parts the completions of one seed.
            sampler.reset(row, job.params, job.prompt, stream=job.choice["index"])
            hidden[row] = 0
            for given in embed(torch.tensor([EOS, *job.prompt])):
                hidden[row] = cell(given, hidden[row])

        slots = torch.tensor(list(running))
        top = max(job.top or 0 for job in running.values())
        draws = sampler.step_with_logprobs(head(hidden[slots]), slots=slots, top=top)
        hidden[slots] = cell(embed(draws.tokens), hidden[slots])
        failures = sampler.status.tolist()  # A failed row ends alone, and its reset clears this.
        for (row, job), token, logprob, _, ids, values in zip(
            list(running.items()), *(each.tolist() for each in draws), strict=True
        ):
            if failures[row]:
                running.pop(row).choice["finish_reason"] = "error"
                continue
            job.choice["tokens"].append(token)
            if job.top is not None:
                best = dict(zip(ids[: job.top], values, strict=False))
                job.choice["logprobs"].append({"logprob": logprob, "top_logprobs": best})
            is_stop = token in job.params.stop_tokens
            if is_stop or len(job.choice["tokens"]) == job.max_tokens:
                running.pop(row).choice["finish_reason"] = "stop" if is_stop else "length"
    return responses


if __name__ == "__main__":
    seeded = {"prompt": "Hello", "n": 3, "seed": 7, "top_p": 0.9, "max_tokens": 6}
    greedy = {"prompt": "Hi", "temperature": 0, "logprobs": True, "top_logprobs": 2}
    for response in serve([seeded, {**greedy, "max_tokens": 1}, {**seeded, "typical_p": 0.5}]):
        print(response)
