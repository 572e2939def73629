"""The manual's Python runs, its commands exist, its links lead somewhere, and its reference is complete."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

from divid import DividConfig
from divid.cli.app import app
from divid.data import Sample, write_samples
from divid.model import loading
from divid.searching import encoder
from divid.video.write import write_video
from tests import tiny
from tests.searching import colours

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def page_id(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=page_id)
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "DEFAULT_MODEL", tiny.save(tmp_path / "my-divid"))  # A tiny one stands in.
    monkeypatch.setattr(encoder, "DEFAULT_ENCODER", colours.save(tmp_path / "encoder", colours.untrained()))
    write_video("clip.mp4", tiny.clip(frames=20).frames, 2)
    write_samples("samples.jsonl", [Sample(id="a", video="clip.mp4", query="noise", spans=[(1, 4)])])
    names = {"__name__": "example"}
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), names)
    assert len(names) > 2


def command_lines(page):
    """The `divid` commands in a page's shell blocks and in its sentences."""
    lines = "\n".join(blocks(page, "bash|sh|console")).replace("\\\n", " ").splitlines()
    lines += re.findall(r"`(divid [a-z][^`]*)`", page.read_text())
    return [line.removeprefix("$ ") for line in lines if line.removeprefix("$ ").startswith("divid ")]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_commands_and_their_options_exist(page):
    for line in command_lines(page):
        words, command = shlex.split(line, comments=True)[1:], typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {spelling for option in command.params for spelling in (*option.opts, *option.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


def links(page):
    """The (file, anchor) of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text())
    return [((page.parent / file if file else page).resolve(), anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert {page.resolve() for page in PAGES if page != index} <= {target for target, _ in links(index)}


def test_every_picture_is_shown():
    shown = {target for page in PAGES for target, _ in links(page)}
    assert {picture.resolve() for picture in (DOCS / "images").iterdir()} <= shown


def test_the_reference_names_every_model_setting():
    page = (DOCS / "reference/settings.md").read_text()
    settings = [name for name, kind in inspect.get_annotations(DividConfig).items() if "ClassVar" not in str(kind)]
    assert settings and [name for name in settings if f"`{name}`" not in page] == []
