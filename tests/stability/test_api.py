import ast
import re
from pathlib import Path

import divid
from tests.stability.public_api import SNAPSHOT, exports, listing, manual

PROMISED = set(SNAPSHOT.read_text().splitlines())


def test_nothing_public_has_changed_or_gone():
    assert sorted(PROMISED - set(listing(only_shown=False))) == []


def test_all_that_is_exported_or_shown_is_promised():
    assert sorted(set(listing(only_shown=True)) - PROMISED) == [], "run: python -m tests.stability.public_api"


def test_the_manual_names_every_export():
    text = manual()
    assert [name for name in exports() if not re.search(rf"\b{name.rpartition('.')[2]}\b", text)] == []


def test_a_package_only_lists_its_names():
    for file in Path(divid.__file__).parent.rglob("__init__.py"):
        defined = [
            node for node in ast.parse(file.read_text()).body if isinstance(node, ast.FunctionDef | ast.ClassDef)
        ]
        assert not defined, file
