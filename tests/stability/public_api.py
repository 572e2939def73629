"""The public API, one fact a line: the commands, what each package exports, and the members that the manual shows.

After adding to it, run: python -m tests.stability.public_api
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer
from pydantic import BaseModel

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


def parameters(name, function):
    yield f"{name}()"
    given = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    for index, parameter in enumerate(given):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        place = "" if stars or parameter.kind == parameter.KEYWORD_ONLY else f"{index}: "
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r:.60}"
        yield f"{name}({place}{stars}{parameter.name}{default.partition(' at 0x')[0]})"


def spelling(kind, member, is_field, is_method):
    """A pattern for the manual's code that shows this member."""
    if member in ("__init__", "__call__"):
        return rf"\b{kind.__name__}\(" if member == "__init__" else kind.__name__
    if is_method:
        return rf"(\.|`|def ){member}[(`]"
    return rf"\b{member}\b" if is_field else rf"[.`]{member}\b(?!=)"


def members(name, kind, code):
    """What Divid's own classes define; what they inherit from libraries is the libraries' promise."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("divid")]
    has_fields = dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel)
    fields = {field for base in own for field in inspect.get_annotations(base)} if has_fields else set()
    for member in sorted({member for base in own for member in vars(base)} | fields):
        if member == "__init__" and dataclasses.is_dataclass(kind) and hasattr(kind, "model_type"):
            continue  # A config's arguments are its fields, and transformers' own.
        if member.startswith("_") and member not in ("__init__", "__call__"):
            continue
        value = inspect.getattr_static(kind, member, None)
        is_method = inspect.isfunction(function := getattr(value, "__func__", value))
        if code is not None and not re.search(spelling(kind, member, member in fields, is_method), code):
            continue
        if is_method:
            yield from parameters(f"{name}.{member}", function)
        else:
            yield f"{name}.{member}"


def commands(name, command):
    yield name
    for option in command.params:
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{name} {flag}{' (required)' if option.required else ''}"
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", child)


def exports():
    """Each exported object, by its full name."""
    modules = map(importlib.import_module, MODULES.split())
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def listing(*, only_shown):
    """With `only_shown`, a class's members count only if the manual's code names them."""
    code = shown_code() if only_shown else None
    lines, seen = list(commands("$ divid", typer.main.get_command(app))), set()
    for name, value in exports().items():
        lines.append(name)
        if id(value) not in seen:
            lines += members(name, value, code) if inspect.isclass(value) else parameters(name, value)
        seen.add(id(value))
    return sorted(set(lines))


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in listing(only_shown=True)))
