"""What needs a process of its own: the Auto classes before Divid is imported, and a Hub at another address."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard

from divid.video.write import write_video
from tests import tiny
from tests.hub.stand_in import serving
from tests.test_docs import ROOT, blocks

OWN_CARD = b"---\nlicense: mit\n---\n# Mine\n"


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    pytest.importorskip("peft")
    folder = tmp_path_factory.mktemp("session")
    base = {file.name: file.read_bytes() for file in tiny.save(folder / "my-divid").iterdir()}
    repos = {"someone/base": base | {"README.md": b"---\nlicense: apache-2.0\n---\nA base."}}
    repos["me/has-a-card"] = {"README.md": OWN_CARD}
    (folder / "own").mkdir()
    (folder / "own/README.md").write_bytes(OWN_CARD)
    write_video(folder / "clip.mp4", tiny.clip().frames, 2)
    (folder / "snippet.py").write_text(*blocks(ROOT / "docs/guides/transformers.md", "py"))
    with serving(repos) as address:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(folder / "hf"), "HF_TOKEN": "stand-in"}
        environment |= {"HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1", "DIVID_CACHE": str(folder / "cache")}
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, Path(__file__).with_name("new_process.py")]
        run = subprocess.run(command, cwd=folder, env=environment, input="", capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return SimpleNamespace(folder=folder, repos=repos, seen=json.loads((folder / "seen.json").read_text()))


def card(session, name):
    return ModelCard(session.repos[name]["README.md"].decode())


def test_the_auto_classes_work_or_say_what_to_do_where_divid_is_not_imported(session):
    assert all("trust_remote_code=True" in message for message in session.seen["untrusted"])
    assert "needs the Divid library" in session.seen["not installed"]
    assert session.seen["trusted"] == ["DividForConditionalGeneration", "DividProcessor"]
    assert [file.name for file in (session.folder / "again").glob("*.py")] == ["auto_divid.py"]


def test_what_was_pushed_answers_as_it_did(session):
    answers = session.seen["answers"]
    assert answers["me/new"] == answers["me/own"] == answers["base"] != answers["tuned"] == answers["me/adapter"]
    assert "auto_divid.py" in session.repos["me/new"]


def test_a_pushed_card_names_its_repository_base_and_licence(session):
    data = card(session, "me/new").data
    assert (data.license, data.base_model, data.tags) == ("apache-2.0", ["someone/base"], ["divid", "mine"])
    for name in ("me/new", "your-name/my-divid"):
        assert f'divid.load("{name}")' in card(session, name).text


def test_pushing_keeps_a_users_own_card(session):
    for name in ("me/has-a-card", "me/own"):
        assert (card(session, name).data.license, card(session, name).text.strip()) == ("mit", "# Mine")
    assert (session.folder / "own/README.md").read_bytes() == OWN_CARD
