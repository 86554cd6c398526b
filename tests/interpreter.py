"""Spares Triton's interpreter work that has no effect on a kernel's results."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def skip_idle_work():
    _patch_the_language_once_per_launch()
    # Each int32 operation is repeated in int64 for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_per_launch():
    """Every call of a jit function patches the modules it sees, which stay so until the end."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    @functools.cache
    def modules_seen_by(function):
        values = function.__globals__.values()
        return frozenset(value for value in values if value is tl or value is tl.core)

    def patch_once(function):
        modules = modules_seen_by(function)
        if modules not in scopes:
            scopes[modules] = patch(function)
        return scopes[modules]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
