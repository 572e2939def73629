"""What every benchmark shares: its setting, timing beside rivals in one run, and the tables of results."""

import json
from pathlib import Path

import pytest

from divid import timing
from divid.bench.setting import Setting
from divid.storage.files import write_json
from divid.tables import markdown

TABLES = pytest.StashKey[dict[str, dict]]()
SMALL = {"heads": 2, "kv_heads": 1, "head_dim": 64, "frames": 4, "vocabulary": 512}


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="a JSON file, in which this run's tables replace older ones")
    parser.addoption("--video", type=Path, help="an MP4, for the comparison with OpenVINO")
    parser.addoption("--untimed", action="store_true", help="check the operators at full size, in a single round")
    parser.addoption("--small", action="store_true", help="tiny sizes: the code runs, and no time means anything")


@pytest.fixture(scope="session")
def small(pytestconfig):
    return pytestconfig.getoption("small")


@pytest.fixture(scope="session")
def setting(small):
    """The paper's, on the GPU if there is one."""
    return Setting.of(**(SMALL if small else {}))


@pytest.fixture(scope="session")
def device(setting):
    return setting.device


@pytest.fixture
def race(device):
    """`timing.race`, by default on the wall clock. Without `warm_up` there are exactly `rounds` rounds."""

    def race(jobs, clock=None, seconds=1.0, rounds=3, warm_up=True):
        clock = clock or timing.wall_clock(device)
        return timing.race(jobs, clock, seconds=seconds * warm_up, rounds=rounds, warm_up=warm_up)

    return race


@pytest.fixture
def report(pytestconfig, setting):
    """`report(title, {column: value, ...})` adds a row to the table of that title. Put units in the columns' names.

    Keywords, such as `dtype`, say where the table's setting differs from the common one.
    """
    tables, path = pytestconfig.stash.setdefault(TABLES, {}), pytestconfig.getoption("results")

    def report(title, row, **own):
        tables.setdefault(title, {"setting": setting.describe() | own, "rows": []})["rows"].append(row)
        if path:  # At once, so that a run that is stopped keeps what it has.
            earlier = json.loads(path.read_text())["tables"] if path.exists() else {}
            write_json(path, {"format_version": 1, "tables": earlier | tables})

    return report


def pytest_terminal_summary(terminalreporter, config):
    for title, table in config.stash.get(TABLES, {}).items():
        terminalreporter.write_line(f"\n### {title}\n\n{markdown(table['rows'])}")
