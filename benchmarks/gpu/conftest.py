import os
from collections.abc import Callable

import pytest

from benchmarks.harness import Role, Target

if os.environ.get("TRITON_INTERPRET") == "1" and "PYTEST_XDIST_WORKER" in os.environ:
    from tests import interpreter

    interpreter.skip_idle_work()


class Results:
    """What a case measured. It is saved if the case passes."""

    def __init__(self, save: Callable[[str, object], None]) -> None:
        self._save = save

    def time(
        self,
        table: str,
        case: str,
        label: str,
        quartiles: list[float],
        role: Role = "peer",
        target: Target | None = None,
    ) -> None:
        """One entry of a case, in seconds. The report gives the others as ratios to ours."""
        labels = {"table": table, "case": case, "label": label, "role": role, "target": target}
        self._save("times", {**labels, "quartiles": quartiles})

    def cell(self, table: str, row: str, column: str, value: float, unit: str) -> None:
        """A figure that the report shows as it is."""
        self._save("cells", {"at": [table, row, column], "value": value, "unit": unit})


@pytest.fixture
def results(record_property: Callable[[str, object], None]) -> Results:
    return Results(record_property)
