"""Atomic files, format versions, caches and run folders. It imports neither torch nor pydantic."""
