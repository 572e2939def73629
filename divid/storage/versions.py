"""Checking what was stored: every format's version, and errors that say where the fault stands."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put `where` before the message of a ValueError. A KeyError is taken for a key that the row lacks."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{where}: the key {error} is missing; is it the right file?") from None
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def check_version(version: object, newest: int, what: str) -> None:
    """Refuse a stored `what` whose version this release cannot read. It reads every version up to `newest`."""
    whole = re.fullmatch(r"\s*(\d{1,9})(\.0)?\s*", str(version))  # A table's cell holds text.
    if whole is None or int(whole[1]) < 1:
        raise ValueError(f"version {version!r:.60} is not a whole number from 1")
    if int(whole[1]) > newest:
        article = "an" if what[0] in "aeiou" else "a"
        raise ValueError(f"{article} {what} of version {whole[1]} needs a newer Divid; this one reads version {newest}")
