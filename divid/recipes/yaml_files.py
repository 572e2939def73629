"""YAML as plain values, with the place where each key stands."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from divid.data.json_files import MAX_NESTING
from divid.recipes.schema import Key, Origins, Recipe

MAX_VALUES = 100_000  # Aliases can make a short file stand for any number.

_TAG = "tag:yaml.org,2002:"
_SCALARS = {  # As YAML 1.2 reads them. PyYAML's own 1.1 takes 1e-3 for text, 010 for 8 and "no" for false.
    "null": r"~|null|",
    "bool": r"true|false",
    "int": r"[+-]?(0|[1-9][0-9_]{0,30}(?<!_))",
    "float": r"[+-]?((\d+\.\d*|\.\d+)(e[+-]?\d+)?|\d+e[+-]?\d+)",
    "merge": r"<<",
}
_Loader: Any = type("Loader", (yaml.SafeLoader,), {"yaml_implicit_resolvers": {}})
_Dumper: Any = type("Dumper", (yaml.SafeDumper,), {})
for _kind, _form in _SCALARS.items():
    yaml.add_implicit_resolver(_TAG + _kind, re.compile(rf"({_form})\Z", re.IGNORECASE), None, _Loader, _Dumper)


def recipe_text(recipe: Recipe) -> str:
    """The recipe as YAML, with its defaults written out."""
    return yaml.dump(recipe.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse(text: str, name: str, origins: Origins, under: Key = ()) -> Any:
    """The values of the file `name`, or of the override `name` of the key `under`. Their places go into `origins`."""

    def at(line: int) -> str:
        return name if under else f"{name}:{line + 1}"

    try:
        loader = _Loader(text.rstrip("\x1a"))
        if (root := loader.get_single_node()) is None:
            return None
        for count, (key, where) in enumerate(_places(root, under, at)):
            origins[key] = where
            if len(key) > MAX_NESTING or count > MAX_VALUES:
                raise ValueError(f"{where}: over the limit of {MAX_NESTING} levels or {MAX_VALUES:,} values")
        return json.loads(json.dumps(loader.construct_document(root)))  # An alias becomes a copy, and a key text.
    except yaml.MarkedYAMLError as error:
        if space := re.search(r":[\xa0\u202f]", text):  # Pasted from a web page; the parser trips further on.
            line = text.count("\n", 0, space.start())
            raise ValueError(f"{at(line)}: a no-break space follows the colon; type a plain one") from None
        cause = "a tab; indent with spaces" if "'\\t'" in str(error.problem) else error.problem
        began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise ValueError(f"{at(getattr(error.problem_mark, 'line', 0))}: not valid YAML: {cause}{began}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise ValueError(f"{at(line)}: not valid YAML: control character {error.character:#x}") from None
    except RecursionError:
        raise ValueError(f"{name}: nested deeper than the limit of {MAX_NESTING} levels") from None


def _places(node: Any, key: Key, at: Callable[[int], str]) -> Iterator[tuple[Key, str]]:
    """Every key below `node`, and where it stands."""
    implicit = _Loader("").resolve(type(node), node.value, (node.id == "scalar" and not node.style, False))
    if node.tag not in (implicit, _TAG + "str"):
        raise ValueError(f"{at(node.start_mark.line)}: a recipe takes no tags such as {node.tag}")
    for index, item in enumerate(node.value if node.id == "sequence" else ()):
        yield (*key, str(index)), at(item.start_mark.line)
        yield from _places(item, (*key, str(index)), at)
    seen = set()
    for name, value in node.value if node.id == "mapping" else ():
        where = at(name.start_mark.line)
        if name.id != "scalar":
            raise ValueError(f"{where}: a key must be a word; put a value that starts with a brace in quotes")
        if name.value in seen:
            raise ValueError(f"{where}: the key {name.value!r} comes twice; remove one")
        seen |= {name.value} - {"<<"}
        yield (*key, name.value), where
        yield from _places(value, key if name.value == "<<" else (*key, name.value), at)
