import re
from pathlib import Path

import divid
from tests.stability.public_api import SNAPSHOT, listing

ROOT = Path(__file__).parents[2]


def test_nothing_public_has_changed_or_gone():
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - set(listing())) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(set(listing()) - set(SNAPSHOT.read_text().splitlines())) == []
    modules = Path(divid.__file__).parent.rglob("*.py")
    assert [path for path in modules if not path.name.startswith("_")] == []


def test_the_docs_name_every_export():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    exports = {line.rpartition(".")[2] for line in listing() if re.fullmatch(r"divid(\.[a-z]+)*\.\w+", line)}
    assert sorted(name for name in exports if not re.search(rf"\b{name}\b", manual)) == []
