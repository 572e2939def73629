"""TempGCap: timestamp-guided captions from published data sets or your own videos (Section 3.3, Appendix B)."""

from divid.tempgcap.pipeline import build

__all__ = ["build"]
