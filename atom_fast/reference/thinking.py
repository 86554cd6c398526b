"""The thinking budget: a thought that has had its tokens is closed."""

from atom_fast._contract.params import SamplingParams


def thought(params: SamplingParams, history: list[int], step: int) -> list[int] | None:
    """The tokens since the row began to think, if it still does."""
    starts = (
        _ends_of(params.thinking_start, history)
        if params.thinking_start
        else [max(len(history) - step, 0)]
    )
    if not starts or _ends_of(params.thinking_end, since := history[starts[-1] :]):
        return None
    return since


def closing_token(params: SamplingParams, history: list[int], step: int) -> int | None:
    budget, end = params.thinking_budget, params.thinking_end
    if budget is None or (tokens := thought(params, history, step)) is None or len(tokens) < budget:
        return None
    if (given := len(tokens) - budget) >= len(end):  # Other tokens were accepted meanwhile.
        given = max(n for n in range(len(end)) if tuple(tokens[len(tokens) - n :]) == end[:n])
    return end[given]


def _ends_of(tag: tuple[int, ...], tokens: list[int]) -> list[int]:
    places = range(len(tag), len(tokens) + 1)
    return [end for end in places if tuple(tokens[end - len(tag) : end]) == tag]
