"""Model cards: what a base's card states, and writing one where the user has written none."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from transformers.utils import cached_file

from divid.hub.revisions import revision_of
from divid.storage.disk_cache import digest
from divid.storage.files import StrPath, write_text

_FILE = "README.md"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_MARK = "<!-- Divid wrote this card ({}), and writes it again at each save until you edit it. -->"
# What transformers and PEFT put into the empty template.
_STOCK_KEYS = {"library_name", "tags", "base_model", "pipeline_tag"}
_STOCK_LINE = re.compile(r"This is the model card of a . transformers model .*|### Framework versions|- PEFT \S+")


def write_card(folder: StrPath, bases: Sequence[str], body: str, **metadata: Any) -> None:
    """Write a card that names the `bases` and their licence above `body`, unless the folder has a user's own."""
    if has_own_card(folder):
        return
    path, stated = Path(folder) / _FILE, {base: _stated_by(base) for base in bases}
    tags = {*metadata.pop("tags", ()), *((path.exists() and ModelCard.load(path).data.tags) or ())}
    licences = [{key: data[key] for key in _LICENCE_KEYS if key in data} for data in stated.values()]
    if licences and all(licence == licences[0] for licence in licences):
        metadata |= licences[0]
    if hub_ids := sorted({name for base, data in stated.items() for name in _hub_ids(base, data)}):
        metadata["base_model"] = hub_ids  # The hub refuses a folder here.
    rows = [
        f"| `{Path(base).resolve().name if Path(base).is_dir() else base}` "
        f"| {data.get('license_name') or data.get('license') or 'Not known: see its own terms'} |"
        for base, data in stated.items()
    ]
    origin = ["| Made from | Licence, by its card |", "|---|---|", *rows] if rows else ["Neither is known."]
    text = "\n".join([body.strip(), "", "## Base and licence", "", *origin])
    data = ModelCardData(tags=sorted(tags), **metadata)
    write_text(path, f"---\n{data.to_yaml()}\n---\n\n{text}\n\n{_mark(data.to_dict(), text)}\n")


def has_own_card(folder: StrPath) -> bool:
    """Whether the folder's card is more than an empty template, or one of ours that nobody has edited."""
    if not (path := Path(folder) / _FILE).exists():
        return False
    try:
        card = ModelCard.load(path)
    except (ValueError, yaml.YAMLError):
        return True
    data, (text, _, last) = card.data.to_dict(), card.text.strip().rpartition("\n")
    if last == _mark(data, text):
        return False
    written = {line for line in card.text.splitlines() if not _STOCK_LINE.fullmatch(line)} - _template_lines()
    return bool(written or set(data) - _STOCK_KEYS)


def _mark(data: Mapping[str, Any], text: str) -> str:
    """Pushing adds tags, so those do not count as an edit."""
    return _MARK.format(digest(sorted(f"{key}={data[key]}" for key in data if key != "tags"), text.strip())[:12])


@cache
def _template_lines() -> set[str]:
    return set(ModelCard.from_template(ModelCardData()).text.splitlines())


def _hub_ids(base: str, stated: Mapping[str, Any]) -> list[str]:
    """A base's own id or, for a folder, those in its card."""
    names = stated.get("base_model") or [] if Path(base).is_dir() else base
    names = names if isinstance(names, list) else [names]
    return [name for name in map(str, names) if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).exists()]


def _stated_by(base: str) -> dict[str, Any]:
    return _read_metadata(base) if Path(base).is_dir() else _hub_metadata(base)


def _read_metadata(base: str) -> dict[str, Any]:
    """Nothing, if there is no card or it cannot be had. That must not stop a model from being saved."""
    try:
        return ModelCard.load(Path(cached_file(base, _FILE, revision=revision_of(base)))).data.to_dict()
    except (OSError, ValueError, yaml.YAMLError):
        return {}


_hub_metadata = cache(_read_metadata)  # Not once a checkpoint.
