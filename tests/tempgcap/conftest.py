import pytest
import torch

from tests.tempgcap.inputs import save_models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The `models` section of a recipe."""
    torch.manual_seed(0)
    return save_models(tmp_path_factory.mktemp("models"))
