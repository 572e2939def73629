import subprocess
import sys

import pytest


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "code",
    [
        "import divid; divid.parse_spans('1 to 2 s')",
        "import divid.video, divid.data, divid.evaluation, divid.plots, divid.storage, divid.hub, divid.searching",
        "import divid.evaluation.lmms",
        "from divid.cli.app import app; app(['--help'], standalone_mode=False)",
    ],
)
def test_light_entry_points_load_neither_torch_nor_transformers(code):
    assert python(f"{code}; import sys; print({{'torch', 'transformers'}} & set(sys.modules))").endswith("set()\n")


def test_the_model_runs_without_pyav_and_pydantic():
    hidden = "import sys; sys.modules.update(av=None, pydantic=None)"
    run = "from tests import tiny; m, p = tiny.build(); print(m(**p('Who?', tiny.clip())).logits.shape[-1])"
    assert python(f"{hidden}; {run}") == "262\n"


def test_a_missing_extra_gives_the_command_to_run(monkeypatch):
    from divid.plots.figure import check_figure_path

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r'plotting needs matplotlib.*pip install "\.\[plots\]"'):
        check_figure_path("plot.png")
