"""Nats per character, and the phrases and new tokens whose effect it measures."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
