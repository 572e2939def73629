"""The commands under one program, and how it ends on bad input."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated

import typer

from divid.cli import ask, bench, data, evaluate, lgmr, search, serve, train
from divid.cli.options import Command

_BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[str, Callable[..., None]] = {
    "ask": ask.ask,
    "ground": ask.ground,
    "batch": ask.batch,
    "serve": serve.serve,
    "search": search.search,
    "calibrate": search.calibrate,
    "init": train.init,
    "train": train.train,
    "distill": train.distill,
    "eval": evaluate.evaluate,
    "score": evaluate.score,
    "compare": evaluate.compare,
    "bench": bench.bench,
    "doctor": bench.doctor,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=Command)(command)
app.add_typer(data.app, name="data")
app.add_typer(lgmr.app, name="lgmr")


@app.callback()  # DeepSpeed's launcher puts --local_rank first, and also sets it in the environment.
def divid(local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0) -> None:
    """Ask long videos questions, and find when things happen in them."""


def main() -> None:
    """Run the command line. Bad input ends with one message and exit status 2."""
    warn_once = lru_cache(1024)(lambda text: print(f"warning: {text}", file=sys.stderr))
    warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
    try:
        app(prog_name="divid")
    except (ValueError, OSError, ModuleNotFoundError) as error:
        if os.environ.get("DIVID_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_BAD_INPUT)


def script() -> None:
    """`main`, as a process of its own. After asking, Python's teardown would only free a million objects one by one."""
    status: list[object] = []

    @atexit.register  # The first to be registered runs last.
    def leave() -> None:
        if gc.get_freeze_count() and status in ([0], [None]):
            sys.stdout.flush()
            os._exit(0)

    try:
        main()
    except SystemExit as stop:
        status.append(stop.code)
        raise
