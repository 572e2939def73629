"""The default model's pinned commit, on a machine with no network."""

import pytest
from huggingface_hub import constants

import divid
from divid.hub.revisions import revision_of
from divid.model.loading import DEFAULT_MODEL
from tests.model.test_conversion import make_smolvlm, saved

COMMIT = "4cde9d208e19519c36917aa170fffc7e381aa0ad"


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The default model's folder in an empty cache."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path / f"models--{DEFAULT_MODEL.replace('/', '--')}"


def test_with_no_network_the_error_says_what_to_download_and_where_to_put_it(cached):
    with pytest.raises(FileNotFoundError) as error:
        divid.load()
    for words in f"hf download {DEFAULT_MODEL} --revision {COMMIT}", "--model FOLDER", cached.name, str(cached.parent):
        assert words in str(error.value)


def test_the_pinned_commit_is_loaded_whatever_main_has_become(cached):
    saved(make_smolvlm()[0], cached / "snapshots" / COMMIT)
    (cached / "snapshots" / ("0" * 40)).mkdir()
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    assert divid.load(device="cpu").model.name_or_path == DEFAULT_MODEL
    assert revision_of("someone/else") == "main"

    (cached / "snapshots" / COMMIT / "model.safetensors").unlink()  # As a download that broke off leaves it.
    with pytest.raises(FileNotFoundError, match="hf download"):
        divid.load()
