"""Imports what an extra provides, or says which extra is missing."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        message = f"{purpose} needs {package}: install the extra atom_fast[{extra}]"
        raise ImportError(message, name=package) from error
