"""TempGCap: timestamp-guided captions from published data sets or your own videos (Section 3.3, Appendix B)."""

from typing import TYPE_CHECKING

from .._lazy import lazy_exports

if TYPE_CHECKING:
    from ._build import build

__all__ = ["build"]

__getattr__ = lazy_exports(__name__, {"build": "._build"})
