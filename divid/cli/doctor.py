"""`divid doctor`."""

from typing import Annotated

import typer

from divid.storage.files import to_json


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Check each back end against float64 on this machine, and print what a bug report needs."""
    from divid.doctor import describe, examine

    report = examine()
    print(to_json(report) if as_json else describe(report))
    raise typer.Exit(0 if report["ok"] else 1)
