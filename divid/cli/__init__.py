"""The `divid` command. Commands hold no logic, and import what they need only when they run."""

import functools
import os
import sys
import warnings
from typing import Annotated

import typer

from divid.cli import ask as _ask
from divid.cli import bench as _bench
from divid.cli import compare as _compare
from divid.cli import data as _data
from divid.cli import doctor as _doctor
from divid.cli import eval as _eval
from divid.cli import init as _init
from divid.cli import lgmr as _lgmr
from divid.cli import score as _score
from divid.cli import search as _search
from divid.cli import train as _train

__all__ = ["main"]

_BAD_INPUT = 2


def _build() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()  # DeepSpeed's launcher puts --local_rank first, and also sets it in the environment.
    def divid(local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0) -> None:
        """Ask long videos questions, and find when things happen in them."""

    asking = _ask.ask, _ask.ground, _search.search
    measuring = _eval.evaluate, _score.score, _compare.compare, _bench.bench, _doctor.doctor
    for command in (*asking, _init.init, _train.train, *measuring):
        app.command("eval" if command is _eval.evaluate else None)(command)
    app.add_typer(_data.app, name="data")
    app.add_typer(_lgmr.app, name="lgmr")
    return app


@functools.cache
def _warn_once(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def main() -> None:
    """Run the command line. Bad input ends with one message and exit status 2."""
    warnings.showwarning = lambda message, *_, **__: _warn_once(str(message))
    try:
        _build()(prog_name="divid")
    except (ValueError, OSError, ModuleNotFoundError) as error:
        if os.environ.get("DIVID_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_BAD_INPUT)
