"""The `divid` command. Commands hold no logic, and import what they need only when they run."""

import functools
import importlib
import os
import pkgutil
import sys
import warnings
from typing import Annotated

import typer

__all__ = ["main"]

_BAD_INPUT = 2


def _build() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()  # DeepSpeed's launcher puts --local_rank first, and also sets it in the environment.
    def divid(local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0) -> None:
        """Ask long videos questions, and find when things happen in them."""

    for module in pkgutil.iter_modules(__path__):
        command = importlib.import_module(f"{__name__}.{module.name}")
        if hasattr(command, "register"):
            command.register(app)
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
