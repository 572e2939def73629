"""Reading a recipe: its bases first, then the file, then each override, and last the check against its schema."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from deepmerge import Merger
from pydantic import ValidationError

from divid.data.json_files import MAX_NESTING
from divid.data.text_files import read_text
from divid.data.values import choose
from divid.recipes.schema import VERSION, Origins, Recipe, explain, origin
from divid.recipes.yaml_files import parse
from divid.storage.files import StrPath, as_path
from divid.storage.versions import check_version, located

MAX_RECIPE_BYTES = 1 << 20
# The build copies the repository's train/ into the package.
_FOLDERS = (Path(__file__).parent / "shipped", Path(__file__).parents[2] / "train")

R = TypeVar("R", bound=Recipe)


class _Step(dict[str, Any]):
    """One part of an override's dotted key, with all that follows it."""


def _reach_in(merger: Merger, path: list[str], old: Any, new: Any) -> Any:
    """A dotted key may number an item of a list. Any other value replaces one of another type."""
    if old is None or not isinstance(new, _Step):
        return new
    ((part, value),) = new.items()
    if not (isinstance(old, list) and part.isdecimal() and int(part) < len(old)):
        found = f"a list of {len(old)}, counted from 0" if isinstance(old, list) else f"{old!r:.60}"
        raise ValueError(f"{'.'.join(path)} has no {part!r}; it is {found}")
    old[int(part)] = merger.value_strategy([*path, part], old[int(part)], value)
    return old


_merge = Merger([(dict, "merge")], ["override"], [_reach_in]).merge  # Sections merge key by key; lists are replaced.


def read_recipe(path: StrPath, schema: type[R], overrides: Sequence[str] = (), *, within: str = "") -> R:
    """Read a file, or the recipe of that name that comes with Divid in the sub-folder `within`.

    An override is `section.key=value`, with the value in YAML; `list.0.key` reaches into a list.
    """
    file = find_file(path, ".yaml", within)
    origins: Origins = {(): str(file)}
    values = _read_with_bases(file, origins, ())
    for override in overrides:
        name, equals, text = override.partition("=")
        key, where = tuple(name.strip().split(".")), f"override {override!r:.200}"
        if not equals or not all(key) or len(key) > MAX_NESTING:
            raise ValueError(f"{where}: write it as key=value or section.key=value")
        origins = {key[:end]: where for end in range(len(key))} | origins | {key: where}
        change = reduce(lambda inner, part: _Step({part: inner}), reversed(key), parse(text, where, origins, key))
        with located(where):
            values = _merge(values, change)
    with located(origin(origins, ("version",))):
        check_version(values.get("version", VERSION), VERSION, "recipe")
    try:
        recipe = schema.model_validate(values)
    except ValidationError as error:
        raise ValueError(explain(error, schema, origins)) from None
    recipe._origins = origins
    return recipe


def find_file(name: StrPath, suffix: str, within: str = "") -> Path:
    """The file at `name`, or else the shipped one of that name in the sub-folder `within`. Its suffix is optional.

    A name may have folders, as table8/momentor has.
    """
    path = as_path(name)
    folder = next(filter(Path.is_dir, _FOLDERS), None)
    if (path.exists() and not path.is_dir()) or folder is None or path.is_absolute() or ".." in path.parts:
        return path
    if not (place := folder / within / path.parent).is_dir():
        return path
    shipped = {file.stem: file for file in sorted(place.glob(f"*{suffix}"))}
    try:
        return shipped[choose(path.name.removesuffix(suffix), shipped, "name")]
    except ValueError as error:
        raise FileNotFoundError(f"{name}: no such file, and none that comes with Divid: {error}") from None


def _read_with_bases(path: Path, origins: Origins, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children or len(children) > MAX_NESTING:
        raise ValueError(f"{path}: this recipe is a base of itself")
    own: Origins = {}
    values = parse(read_text(path, limit_bytes=MAX_RECIPE_BYTES), str(path), own)
    if not isinstance(values, dict):
        found = "is empty" if values is None else f"holds {values!r:.40}"
        raise ValueError(f"{path}:1: a recipe is lines of `key: value`; this file {found}")
    if (base := values.pop("base", None)) is not None:
        if not isinstance(base, str) or not (path.parent / as_path(base)).is_file():
            raise ValueError(f"{own['base',]}: base {base!r:.200} is not a file; its path starts at {path.parent}")
        values = _merge(_read_with_bases(path.parent / as_path(base), origins, (*children, path.resolve())), values)
    origins |= own
    return values
