"""The manual's Python runs, its commands exist, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from divid.cli.app import app
from divid.data import Sample, write_samples
from divid.model.loading import folders
from divid.searching import encoder
from divid.video.write import write_video
from tests import tiny
from tests.searching import colours

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folders, "DEFAULT_MODEL", tiny.save(tmp_path / "my-divid"))  # A tiny one stands in.
    monkeypatch.setattr(encoder, "DEFAULT_ENCODER", colours.save(tmp_path / "encoder", colours.untrained()))
    write_video("clip.mp4", tiny.clip(frames=20).frames, 2)
    write_samples("samples.jsonl", [Sample(id="a", video="clip.mp4", query="noise", spans=[(1, 4)])])
    names = {"__name__": "example"}
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), names)
    assert len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_their_options_exist(page):
    for line in "\n".join(blocks(page, "bash|sh|console")).replace("\\\n", " ").splitlines():
        if line.startswith("divid "):
            words, command = shlex.split(line, comments=True)[1:], typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {spelling for option in command.params for spelling in (*option.opts, *option.secondary_opts)}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
