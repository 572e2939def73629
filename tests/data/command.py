import sys
import warnings
from typing import NamedTuple

import pytest

from divid import cli


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(capsys, *arguments):
    """Run the real entry point in this process, as if it were a new one."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
        warnings.simplefilter("always", UserWarning)
        patch.setattr(sys, "argv", ["divid", *map(str, arguments)])
        cli.main()
    return Result(stop.value.code, *capsys.readouterr())


def overriding(usual, *arguments):
    """The arguments, and each option of the mapping `usual` that they do not give. A command takes none twice."""
    return [
        *arguments,
        *(word for option, value in usual.items() if option not in arguments for word in (option, value)),
    ]
