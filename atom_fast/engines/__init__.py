"""The sampler inside serving engines. Each adapter imports its engine only when it is used."""

import lazy_loader

# vLLM and SGLang load their adapters by name.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
