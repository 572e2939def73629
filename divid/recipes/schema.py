"""What every recipe's schema is made of, and how a value that does not fit it is explained."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from divid.data.values import closest
from divid.storage.files import as_path

VERSION = 1

Key = tuple[str, ...]
Origins = dict[Key, str]  # The `file:line` or the override that set each key.


def _at_home(path: str) -> str:
    return str(as_path(path)) if path.startswith("~") else path


PathText = Annotated[str, Field(min_length=1), AfterValidator(_at_home)]  # A path as written, or a hub id.


class Section(BaseModel):
    """A part of a recipe. A key that it does not declare is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_switch_as_number(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        value = validate(given)
        if isinstance(given, bool) and not isinstance(value, bool):  # pydantic would take true for 1.
            raise ValueError(f"needs a number, not {str(given).lower()}")
        return value


class Recipe(Section):
    """A whole recipe. In a file it may also have `base`: a recipe, relative to it, whose values it starts from."""

    version: int = VERSION
    _origins: Origins = PrivateAttr(default_factory=dict)

    def where(self, key: str = "") -> str:
        """The `file:line` or the override that set a dotted key, or else its section, to begin a message with."""
        return origin(self._origins, tuple(key.split(".")))


def as_list(value: Any) -> Any:
    """One value where a list is wanted stands for a list of it."""
    return value if isinstance(value, list | tuple) else [] if value in (None, "none") else [value]


def origin(origins: Origins, key: Key) -> str:
    return next((origins[key[:end]] for end in range(len(key), -1, -1) if key[:end] in origins), "the recipe")


def explain(error: ValidationError, schema: type[BaseModel], origins: Origins) -> str:
    # An unknown key may be why another is missing. Of a union's members, the one that got furthest is the one meant.
    first = min(error.errors(), key=lambda item: (item["type"] != "extra_forbidden", -len(item["loc"])))
    key = tuple(map(str, first["loc"]))
    where, name = origin(origins, key), ".".join(key)
    if first["type"] == "extra_forbidden":
        return f"{where}: unknown key {name!r:.100}; {_advice(schema, key)}"
    if first["type"] == "missing":
        name = ".".join(_needed(schema, key))
        return f"{where}: {name} is missing; add it to the recipe, or pass {name}=..."
    if first["type"] == "value_error":
        return f"{where}: " + f"{name}: " * bool(name) + first["msg"].removeprefix("Value error, ")
    cause = re.sub(r"a valid dictionary.*", "a section of `key: value` lines", first["msg"])
    cause = cause.replace("a valid tuple", "a list").replace("a valid string", "text, in quotes if need be")
    return f"{where}: {name} is {first['input']!r:.60}; {cause[0].lower()}{cause[1:]}"


def _needed(schema: type[BaseModel], key: Key) -> Key:
    """For a missing section, the first key that it must have."""
    section = schema.model_fields[key[0]].annotation if len(key) == 1 else None
    if isinstance(section, type) and issubclass(section, BaseModel):
        return (*key, *[name for name, field in section.model_fields.items() if field.is_required()][:1])
    return key


def _advice(schema: type[BaseModel], key: Key) -> str:
    known = list(_keys(schema))
    section = tuple(part for part in key[:-1] if not part.isdecimal())
    beside = [other[-1] for other in known if other[:-1] == section]
    if guess := closest(key[-1].rpartition(".")[2], [other[-1] for other in known]):
        if guess in beside:
            return f"did you mean {'.'.join((*key[:-1], guess))!r}?"
        return f"did you mean {next('.'.join(other) for other in known if other[-1] == guess)!r}?"
    return f"the keys here are {', '.join(beside)}"


def _keys(annotation: Any, prefix: Key = ()) -> Iterator[Key]:
    """Every key that a schema declares, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*prefix, name)
            yield from _keys(field.annotation, (*prefix, name))
    for member in get_args(annotation):
        yield from _keys(member, prefix)
