import gzip
import tracemalloc

import pytest

from divid.data import text_files
from divid.data.json_files import read_entries, read_json, read_rows
from divid.data.text_files import read_csv, read_lines, read_text

CLEAN = '{"id": "é"}\n{"id": 2}\n'
ROWS = [{"id": "é"}, {"id": 2}]


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "f").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "f"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_encodings_and_line_ends(file, encoding, line_end):
    assert read_text(file(CLEAN.replace("\n", line_end).encode(encoding))) == CLEAN


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('\n{"id": "é"}\n\n  \n{"id": 2}', [2, 5]),
        ('[{"id": "é"}, {"id": 2}]', [1, 1]),
        ('[\n {\n  "id": "é"\n },\n {\n  "id": 2\n }\n]\n', [2, 5]),
        ('{\n "id": "é"\n}\n{\n "id": 2\n}\n', [1, 4]),
        ('\ufeff{"id": "é"},\n\ufeff{"id": 2},\n', [1, 2]),
    ],
)
def test_rows_know_their_line_in_every_layout(file, text, lines):
    assert list(read_rows(file(text))) == list(zip(lines, ROWS, strict=True))


def test_only_real_line_ends_split_lines(file):
    assert list(read_lines(file("a\u2028b\n\n c \n"))) == [(1, "a\u2028b"), (3, "c")]


def test_every_cut_of_the_last_row_is_named(file):
    last = '{"id": "x]", "spans": [[1.5, 2e1]], "ok": true}'
    for length in range(1, len(last)):
        with pytest.raises(ValueError, match=r"f:3: the file is cut off"):
            list(read_rows(file(CLEAN + last[:length])))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": \n{"a": 3}\n{"a": 4}\n', r"f:2: not valid JSON"),
        ("{'a': 1}\n", r"f:1: not valid JSON: Expecting property name"),
        ('[{"a": 1},\n', r"f:2: the file is cut off"),
        ('{"a": 1}\nid,spans\n', r"f:2: each row must be a JSON object"),
        ('{"a": 1, "a": 2}', r"f:1: the key 'a' comes twice"),
        ('{"a":' + "[" * 70 + "]" * 70 + "}", r"f:1: nested deeper"),
        ('{"a":' + "[" * 100_000, r"f:1: nested deeper"),
        ('{}\n{"a": "é"}'.encode("cp1252"), r"f:2: byte 0xe9 is not UTF-8"),
        (b"{}\n{}\n" + bytes(100), r"f:3: a zero byte"),
        (gzip.compress(b"{}", mtime=0), r"f: this is a gzip file"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files(file, content, message):
    with pytest.raises(ValueError, match=message):
        list(read_rows(file(content)))


def test_limits(file):
    with pytest.raises(ValueError, match="over the limit of 10 bytes"):
        read_text(file(CLEAN), limit_bytes=10)
    long_row = file('{}\n{"a": "' + "x" * text_files.MAX_ROW_CHARACTERS + '"}')
    for read in read_rows, read_lines:
        with pytest.raises(ValueError, match=r"f:2: this row has .* characters; the limit"):
            list(read(long_row))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing: cannot be read"):
        read_text(tmp_path / "nothing")


def test_entries_and_whole_values(file):
    path = file('{"version": 1,\n"db": {\n"a": [1],\n"b": 2}}')
    assert list(read_entries(path, under="db")) == [(3, "a", [1]), (4, "b", 2)]
    assert read_json(path) == {"version": 1, "db": {"a": [1], "b": 2}}
    with pytest.raises(ValueError, match="f:2: the key 'a' comes twice"):
        list(read_entries(file('{"a": 1,\n"a": 2}')))
    with pytest.raises(ValueError, match="f:2: more follows"):
        read_json(file("{}\n{}"))
    with pytest.raises(ValueError, match="the file is empty"):
        read_json(file("\n"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('id,name\n1,"a, b"\n', 2),
        ("sep=;\nID; Name\n\n;\n1;a, b\n", 5),
        ("id;name;size, in MB\n1;a, b;2\n", 2),
        ("A title\n\nname\tid\t\na, b\t1\t\n", 4),
    ],
)
def test_tables_as_spreadsheets_save_them(file, text, line):
    [(number, row)] = read_csv(file(text), ["id", "name"])
    assert (number, row["id"], row["name"]) == (line, "1", "a, b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,name\n1,a, b\n", "f:2: 3 cells under a header of 2"),
        ('id,name\n1,"a\nb"\n2', "f:4: 1 cells"),
        ('id,name\n1,"a', "f:2: this row is not valid CSV"),
        ("id,title\n1,a\n", "f:1: no header names the columns id, name"),
    ],
)
def test_bad_tables(file, text, message):
    with pytest.raises(ValueError, match=message):
        list(read_csv(file(text), ["id", "name"]))


def test_a_file_in_another_format_is_not_skipped_row_by_row(file):
    errors = []
    with pytest.raises(ValueError, match=r"f:201: .*giving up"):
        list(read_rows(file("{'a': 1}\n" * 300), errors.append))
    assert len(errors) == 200


STREAMED = [
    CLEAN.replace("\n", "\r\r\n") * 30,
    "[" + ", ".join(['{"id": "é", "n": 1.25e3, "ok": true}'] * 30) + "]",
    "[" + ", ".join(['{"id": 1}'] * 30) + ', {"id" 2}, ' + ", ".join(['{"id": 1}'] * 30) + "]",
    '{"a": "' + "long " * 90 + '"}\n{\n "a": ,\n "b": 1\n}\n{\n "a": 2\n}\n' + CLEAN * 20 + '{"a": "cut',
    '[{"a": 1}, null, {"a": 1, "a": 2},\n"text", {"a": 3}]',
]


@pytest.mark.parametrize("text", STREAMED, ids=range(len(STREAMED)))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_rows_and_errors_do_not_depend_on_where_the_blocks_end(file, monkeypatch, text, encoding):
    def outcome():
        seen = []
        try:
            seen.extend(read_rows(path, seen.append))
        except ValueError as error:
            seen.append(f"stopped: {error}")
        return list(map(str, seen)), list(read_lines(path))

    path = file(text.encode(encoding))
    whole = outcome()
    for size in range(4, 12):
        monkeypatch.setattr(text_files, "_BLOCK_BYTES", size)
        assert outcome() == whole


def test_a_bad_item_of_an_array_is_skipped_alone(file):
    errors = []
    assert list(read_rows(file(STREAMED[-1]), errors.append)) == [(1, {"a": 1}), (2, {"a": 3})]
    assert len(errors) == 3


def test_a_broken_row_of_a_table_is_skipped_but_an_open_quote_is_not(file):
    errors = []
    rows = read_csv(file('id,name\n1\n2,"a" b\n3,c\n4,"open\n5,d\n'), ["id", "name"], errors.append)
    assert (next(rows), len(errors)) == ((4, {"id": "3", "name": "c"}), 2)
    with pytest.raises(ValueError, match="f:5: this row is not valid CSV"):
        next(rows)


def test_a_file_is_never_held_whole(file, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 1 << 12)
    path = file("[" + ", ".join(['{"text": "' + "x" * 500 + '"}'] * 4000) + "]")
    tracemalloc.start()
    count, (_, peak) = sum(1 for _ in read_rows(path)), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (count, peak < path.stat().st_size / 20) == (4000, True)


@pytest.mark.parametrize(
    "value",
    [
        *(
            "0.1",
            "-0",
            "-0.0",
            "1e999",
            "2.2250738585072011e-308",
            "1E2",
            "9" * 30,
            "9" * 5000,
            "01",
            "NaN",
            "-Infinity",
        ),
        *(r'"\ud83d"', r'"\ud83d\ude00"', r'"\u0000\/"', '"\t"', "[1,]", '{"a": 1, "\\u0061": 2}', "[" * 64 + "]" * 64),
    ],
    ids=lambda value: value[:20],
)
def test_a_row_that_fills_its_line_reads_as_an_item_of_an_array_does(file, value):
    def outcome(text):
        try:
            return repr(list(read_rows(file(text))))
        except ValueError as error:
            return str(error)

    assert outcome(f'\n{{"v": {value}}}\n') == outcome(f'[\n{{"v": {value}}}\n]')
