"""Text files and tables, however they were saved. Rows know their line."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

from divid.storage.files import StrPath, as_path

MAX_FILE_BYTES = 4 << 30
MAX_ROW_CHARACTERS = 16 << 20

OnError = Callable[[ValueError], object]

_NOT_TEXT = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip or Excel", b"PAR1": "Parquet"}
_HEADER_WITHIN_LINES = 20
_BLOCK_BYTES = 1 << 20


def stop(error: ValueError) -> None:
    """The default `on_error`."""
    raise error


def read_pieces(path: StrPath, limit_bytes: int = MAX_FILE_BYTES) -> Iterator[str]:
    """The text of a UTF-8, UTF-16 or UTF-32 file as a stream, with no byte order mark and every line end as `\\n`."""
    blocks = _read_blocks(path, limit_bytes)
    first = next(blocks, b"")
    for magic, kind in _NOT_TEXT.items():
        if first.startswith(magic):
            raise ValueError(f"{path}: this is a {kind} file; unpack it or export it as text")
    decode, line, held = codecs.getincrementaldecoder(json.detect_encoding(first))().decode, 1, ""
    for number, block in enumerate(chain([first], blocks, [b""])):
        try:
            text = held + decode(block, not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ValueError(
                f"{path}:{line}: byte {error.object[error.start]:#04x} is not {error.encoding.upper()} text, "
                "so the file is cut off or in another encoding; save it as UTF-8"
            ) from None
        end = len(text.removesuffix("\r").removesuffix("\r") if block else text)  # The next block may end this line.
        text, held = text[:end] if number else text[:end].lstrip("\ufeff"), text[end:]
        if "\r" in text:
            text = re.sub(r"\r\r?\n|\r", "\n", text)  # Writing "\r\n" as text on Windows gives "\r\r\n".
        if (zero := text.find("\0")) >= 0:
            line += text.count("\n", 0, zero)
            raise ValueError(f"{path}:{line}: a zero byte; the file is damaged or is not text")
        line += text.count("\n")
        yield text


def read_text(path: StrPath, *, limit_bytes: int = MAX_FILE_BYTES) -> str:
    """All of `read_pieces`."""
    return "".join(read_pieces(path, limit_bytes))


def read_lines(path: StrPath) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number."""
    for number, line in enumerate(_lines(path), 1):
        if line := line.strip().strip("\ufeff\x1a"):
            yield number, line


def read_csv(path: StrPath, columns: Sequence[str], on_error: OnError = stop) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row of a table with its line. Keys are the header's names, in lower case. A broken row goes to `on_error`.

    The header is the first line that names all of `columns`, and it shows what the separator is.
    """
    lines = _lines(path)
    if (found := next((each for each in _headers(lines) if set(columns) <= set(each[2])), None)) is None:
        raise ValueError(f"{path}:1: no header names the columns {', '.join(columns)}; is it the right file?")
    header_line, separator, header = found
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise ValueError(f"{path}:{header_line}: the column {repeated[0]!r} comes twice; remove one")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = [cell.strip().strip("\x1a") for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            alone = header_line + reader.line_num == line  # Else an open quote has swallowed rows, which none may lose.
            (on_error if alone else stop)(ValueError(f"{path}:{line}: this row is not valid CSV: {error}"))
            continue
        if not any(cells) or _names(cells) == header:
            continue
        if any(header[len(cells) :]) or any(cells[len(header) :]):
            cause = f"the row is cut off, or a cell with {separator!r} in it needs quotes"
            on_error(ValueError(f"{path}:{line}: {len(cells)} cells under a header of {len(header)}; {cause}"))
        else:
            yield line, dict(zip(header, cells, strict=False))


def read_headers(path: StrPath) -> Iterator[tuple[int, str, list[str]]]:
    """Each line that may be a table's header, since a title may stand above: its number, separator and names."""
    return _headers(_lines(path))


def _headers(lines: Iterator[str]) -> Iterator[tuple[int, str, list[str]]]:
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # Of two separators the commoner wins, and not the comma.
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        try:
            separator = sniffer.sniff(line[:4096], ",;\t|").delimiter
        except csv.Error:  # One column.
            separator = ","
        cells = csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
        yield number, separator, _names(next(cells))


def _read_blocks(path: StrPath, limit: int) -> Iterator[bytes]:
    try:
        with as_path(path).open("rb") as file:
            size, count = as_path(path).stat().st_size, 0  # A pipe has no size, so count as well.
            for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
                if max(size, count := count + len(block)) > limit:
                    raise ValueError(f"{path}: is over the limit of {limit:,} bytes; split it")
                yield block
    except OSError as error:
        raise type(error)(f"{path}: cannot be read: {error.strerror}") from None


def _lines(path: StrPath) -> Iterator[str]:
    number, rest = 1, ""
    for piece in read_pieces(path):
        *whole, rest = (rest + piece).split("\n")
        check_length(len(whole[0] if whole else rest), f"{path}:{number}")  # Only the first can outgrow a piece.
        number += len(whole)
        yield from (f"{line}\n" for line in whole)
    yield rest


def check_length(length: int, where: str, limit: int = MAX_ROW_CHARACTERS) -> None:
    if length > limit:
        raise ValueError(f"{where}: this row has {length:,} or more characters; the limit is {limit:,}")


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower() for cell in cells]
