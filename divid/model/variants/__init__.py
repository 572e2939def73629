"""The paper's ablations and rivals: small classes that the config picks once, at construction."""

from divid.model.layer import Selection
from divid.model.variants.selection import register_selection

__all__ = ["Selection", "register_selection"]
