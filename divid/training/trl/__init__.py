"""TRL's trainers for Divid, the data that they take, and rewards for grounding. The trainers need the extra `trl`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
