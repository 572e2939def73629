"""The public API, one fact a line: the commands, what each package exports, and the members that the manual shows.

After adding to it, run: python -m tests.stability.public_api
"""

import re
from pathlib import Path

import typer

from divid.cli.app import app

SNAPSHOT = Path(__file__).with_name("api.txt")
ROOT = Path(__file__).parents[2]
MODULES = """
    divid divid.cli divid.data divid.evaluation divid.inference divid.lgmr divid.model divid.model.variants divid.ops
    divid.ops.fused divid.ops.int8 divid.plots divid.searching divid.tempgcap divid.training divid.training.trl
    divid.video
"""


def manual():
    return "\n".join(page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])


def shown_code():
    """The manual's code. A bare name counts as a member, unless it is a command's."""
    code = re.findall(r"```.*?```|`[^`]+`", manual(), re.DOTALL)
    words = {f"`{word}`" for line in commands("", typer.main.get_command(app)) for word in line.split()}
    return " ".join(piece for piece in code if piece not in words)
    code = shown_code() if only_shown else None
