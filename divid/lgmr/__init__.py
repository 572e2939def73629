"""LGMR: a small model with no LLM that finds one span of a long video for each paragraph of its synopsis."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
