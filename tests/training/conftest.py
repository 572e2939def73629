import pytest

from divid.training import train
from tests.training import runs


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return runs.make_workspace(tmp_path_factory.mktemp("workspace"))


@pytest.fixture
def run(workspace, tmp_path):
    """`run("key=value", ...)` trains in this process, into `tmp_path / name`."""
    return lambda *overrides, name="out": train(workspace / "recipe.yaml", [f"output={tmp_path / name}", *overrides])


@pytest.fixture
def launch(workspace, tmp_path):
    """The same through the command, in new processes."""

    def launch(*overrides, name="out", **options):
        return runs.launch(tmp_path, workspace / "recipe.yaml", [f"output={tmp_path / name}", *overrides], **options)

    return launch


@pytest.fixture(scope="session")
def reference(workspace):
    """The recipe's result, from one process that takes each batch in one pass."""
    train(workspace / "recipe.yaml", ["train.device_batch=4", "data.cache=false"])
    return workspace / "out"
