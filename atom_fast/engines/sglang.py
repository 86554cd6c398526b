"""SGLang: `ATOM_FAST_SGLANG=1`.

Every SGLang process loads this plugin once the package is installed. So it stays light, and does
nothing without the variable. A backend's name could not be the switch: on a CPU, and for
deterministic inference, SGLang overwrites it.
"""

import os


def register() -> None:
    if os.environ.get("ATOM_FAST_SGLANG", "").lower() in ("", "0", "false", "no", "off"):
        return
    try:
        from atom_fast.engines import _sglang_backend

        _sglang_backend.install()
    except ImportError as error:
        # SGLang would only log an exception, and then serve our requests with its own sampler.
        raise SystemExit(str(error)) from error
