"""Finds what an adapter needs of its engine, or says that it has moved."""

import importlib.metadata
import pkgutil
from collections.abc import Mapping
from typing import Any

TESTED = {"transformers": "5.27.0", "vllm": "0.36.0", "sglang": "1.0.1"}


def find(path: str, *attributes: str) -> Any:
    """What a dotted path names, once it is known to have these attributes."""
    engine = path.partition(".")[0]
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _moved(engine, path) from error
    require(engine, found, *attributes)
    return found


def require(engine: str, holder: Any, *attributes: str) -> None:
    for name in attributes:
        if not hasattr(holder, name):
            raise _moved(engine, f"{getattr(holder, '__name__', type(holder).__name__)}.{name}")


def refuse(features: Mapping[str, object]) -> None:
    """Names every feature that is on."""
    if names := [name for name, is_on in features.items() if is_on]:
        raise ValueError(f"atom_fast cannot sample with {' or '.join(names)}")


def _moved(engine: str, what: str) -> ImportError:
    try:
        found = f"{engine} {importlib.metadata.version(engine)} has no {what}"
    except importlib.metadata.PackageNotFoundError:
        found = f"{engine} is not installed"
    return ImportError(f"{found}: atom_fast's adapter was tested with {engine} {TESTED[engine]}")
