import pytest

import divid
from tests import tiny

pytest.importorskip("fastapi")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("served") / "model", **tiny.JOINT)


@pytest.fixture
def model(folder):
    """It writes only ASCII, and never stops by itself."""
    loaded = divid.load(folder, device="cpu")
    allowed = loaded.processor.tokenizer('abcdefghijklmnopqrstuvwxyz<>&"{}:, ').input_ids
    loaded.bias = loaded.model.lm_head.weight.new_full((tiny.VOCABULARY,), -1e4)
    loaded.bias[allowed] = 0
    logits = loaded.model.logits
    loaded.model.logits = lambda hidden: logits(hidden) + loaded.bias
    return loaded


@pytest.fixture
def server(model):
    from tests.serving.servers import served

    with served(model) as server:
        yield server


@pytest.fixture
def video(tmp_path):
    from tests.serving.servers import clip

    return clip(tmp_path / "a.mp4")
