"""Searching hours of video for every occurrence of a thing."""

from divid.searching.findings import Hit
from divid.searching.run import search

__all__ = ["Hit", "search"]
