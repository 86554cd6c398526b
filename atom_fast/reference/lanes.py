"""Lanes of a corpus, an id at a time. `atom_fast.CorpusLanes` is tested against this."""

from collections.abc import Sequence

_BOS = 257


def lane_batch(
    ids: Sequence[int], step: int, lanes: int, length: int, rank: int = 0, world_size: int = 1
) -> tuple[list[list[int]], list[list[int]], list[list[bool]]]:
    """`x`, `y` and `reset` of batch number `step`. `ids` is the whole split."""
    count = lanes * world_size
    sizes = [len(ids) // count + (number < len(ids) % count) for number in range(count)]
    x, y, reset = [], [], []
    for number in range(rank * lanes, (rank + 1) * lanes):
        start = sum(sizes[:number])
        places = [start + (step * length + column) % sizes[number] for column in range(length)]
        x.append([ids[place] for place in places])
        y.append([ids[(place + 1) % len(ids)] for place in places])
        reset.append([ids[place] == _BOS or place == start for place in places])
    return x, y, reset
