"""Video-MME's table of questions."""

import re
import string
from collections.abc import Iterator
from pathlib import Path

from divid.data.datasets.records import Records, reading, video_name
from divid.data.json_files import Row, read_rows
from divid.data.text_files import OnError
from divid.data.values import choose, to_text

LENGTHS = ("short", "medium", "long")


def videomme(path: Path, on_error: OnError, lengths: tuple[str, ...] = LENGTHS) -> Records:
    """The published Parquet file, or its rows as JSON. `duration` there is one of `LENGTHS`."""
    for line, row in _parquet_rows(path) if path.suffix.lower() == ".parquet" else read_rows(path, on_error):
        with reading(path, line, on_error):
            if (length := choose(to_text(row["duration"]).lower(), LENGTHS, "duration")) not in lengths:
                continue
            if not isinstance(row["options"], list):
                raise ValueError(f"options must be a list, not {row['options']!r:.60}")
            lettered = zip(string.ascii_uppercase, map(to_text, row["options"]), strict=False)
            options = [re.sub(rf"^{letter}\.\s*(?=\S)", "", option) for letter, option in lettered]
            meta = {"duration": length} | {key: to_text(row[key]) for key in ("domain", "sub_category")}
            fields = {
                "id": row["question_id"],
                "video": f"{video_name(row['videoID'])}.mp4",
                "type": to_text(row["task_type"]),
            }
            yield (
                line,
                fields | {"question": row["question"], "options": options, "answer": row["answer"], "meta": meta},
            )


def _parquet_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """A row's number, from 1, stands for its line."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return enumerate(pq.ParquetFile(path).read().to_pylist(), 1)
    except (pa.ArrowException, OSError) as error:
        advice = "it may be cut off, or a Git LFS pointer; download it again"
        raise ValueError(f"{path}: cannot be read as Parquet ({error}); {advice}") from None
