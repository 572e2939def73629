"""Published files of questions, with or without options and spans."""

import hashlib
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from divid.data.datasets.records import Records, reading, video_name, whole
from divid.data.json_files import Row, read_entries, read_rows
from divid.data.text_files import OnError, read_csv, read_lines
from divid.data.values import choose, to_spans, to_text

RIGHT_LETTER = "rextime_letter"  # The key in `meta` of a question whose options are not at hand.

_NEXT_OPTIONS = ["a0", "a1", "a2", "a3", "a4"]
_ACTIVITYNET_QA_TYPES = [
    "motion",
    "spatial",
    "temporal",
    *(f"free/{kind}" for kind in ["yes-no", "color", "object", "location", "number", "other"]),
]
_NEXT_TYPES = {  # The official scorer joins the questions on what came before (TP) with those on what came next.
    "CW": "causal/why",
    "CH": "causal/how",
    "TN": "temporal/before-after",
    "TP": "temporal/before-after",
    "TC": "temporal/when",
    "DC": "descriptive/count",
    "DL": "descriptive/location",
    "DO": "descriptive/other",
}


def _index(value: object, count: int) -> int:
    if (index := whole(value)) >= count:
        raise ValueError(f"expected an index from 0 to {count - 1}, not {index}")
    return index


def _next_questions(path: Path, on_error: OnError, video_column: str) -> Records:
    folders = path.with_name("map_vid_vidorID.json")
    paths = {video: place for _, video, place in read_entries(folders)} if folders.exists() else {}
    for line, row in read_csv(path, [video_column, "question", "answer", "qid", "type", *_NEXT_OPTIONS], on_error):
        with reading(path, line, on_error):
            video, qid = str(whole(row[video_column])), whole(row["qid"])
            kind = _NEXT_TYPES[choose(row["type"].upper(), _NEXT_TYPES, "question type")]
            fields = {"id": f"{video}_{qid}", "video": f"{paths.get(video, video)}.mp4"}
            question = {"question": row["question"], "options": [row[key] for key in _NEXT_OPTIONS]}
            yield line, fields | question | {"answer": row["answer"], "type": kind}


def nextqa(path: Path, on_error: OnError) -> Records:
    """A table whose `answer` is an index."""
    for line, fields in _next_questions(path, on_error, "video"):
        with reading(path, line, on_error):
            yield line, fields | {"answer": string.ascii_uppercase[_index(fields["answer"], len(_NEXT_OPTIONS))]}


def nextgqa(path: Path, on_error: OnError) -> Records:
    """A table whose `answer` is an option's text. The spans are in `gsub_<split>.json` beside it."""
    spans_path = path.with_name(f"gsub_{path.stem}.json")
    evidence = {}
    for line, video, entry in read_entries(spans_path):
        with reading(spans_path, line, on_error):
            for qid, spans in entry["location"].items():
                evidence[f"{video}_{qid}"] = {"duration": entry["duration"], "spans": to_spans(spans)}
    for line, fields in _next_questions(path, on_error, "video_id"):
        with reading(path, line, on_error):
            if fields["id"] not in evidence:
                raise ValueError(f"question {fields['id']} has no spans in {spans_path.name}")
            if fields["answer"] not in fields["options"]:
                raise ValueError(f"the answer {fields['answer']!r:.60} is none of the options")
            letter = string.ascii_uppercase[fields["options"].index(fields["answer"])]
            yield line, fields | evidence[fields["id"]] | {"answer": letter}


def rextime(path: Path, on_error: OnError) -> Records:
    """The scorer's JSON Lines, or the data set's own JSON, which alone has the options.

    With no options at hand a question can only be a query, and its right letter goes to `meta`.
    """
    full = path.with_suffix(".json")
    details = {}
    if full != path and full.exists():
        for line, row in read_rows(full, on_error):
            with reading(full, line, on_error):
                details[row["qid"]] = row
    for line, row in read_rows(path, on_error):
        with reading(path, line, on_error):
            row = details.get(row["qid"], {}) | row
            question, spans = _first(row, "query", "question"), _first(row, "relevant_windows", "span")
            fields = {"id": row["qid"], "video": f"{video_name(row['vid'])}.mp4", "duration": row.get("duration")}
            fields |= {"spans": spans, "type": row.get("category")}
            if row.get("options"):
                yield line, fields | {"question": question, "options": row["options"], "answer": row["ans"]}
            else:
                yield line, fields | {"query": question, "meta": {RIGHT_LETTER: to_text(row["ans"])}}


def cgbench(path: Path, on_error: OnError) -> Records:
    """A JSON array of questions with their clue intervals."""
    for line, row in read_rows(path, on_error):
        with reading(path, line, on_error):
            fields = {"id": row["qid"], "video": f"{video_name(row['video_uid'])}.mp4", "duration": row["duration"]}
            fields |= {"question": row["question"], "options": row["choices"], "answer": row["right_answer"]}
            yield line, fields | {"spans": row["clue_intervals"], "type": row.get("sub_category")}


def deve_qa(path: Path, on_error: OnError) -> Records:
    """Either the layout of the authors' loader, or rows with an `answer` and its `distract_answers`."""
    for index, (line, row) in enumerate(read_rows(path, on_error)):
        with reading(path, line, on_error):
            video = row.get("video_path") or f"{video_name(_first(row, 'video_id', 'vid'))}.mp4"
            fields = {"id": row.get("qid", index), "video": video, "duration": row.get("duration") or None}
            fields |= {"question": row["question"], "spans": _first(row, "gt_span", "timestamp", "timestamps", "span")}
            answer = row["answer"]
            if "distract_answers" in row:
                # The file keeps the answer apart. Its place must look random, and be the same in every conversion.
                options = list(row["distract_answers"])
                place = int.from_bytes(hashlib.sha256(f"{video}{row['question']}".encode()).digest())
                place %= len(options) + 1
                options.insert(place, answer)
                answer = string.ascii_uppercase[place]
            elif isinstance(options := row["options"], Mapping):
                options = [options[letter] for letter in string.ascii_uppercase[: len(options)]]
            yield line, fields | {"options": options, "answer": answer}


def activitynet_qa(path: Path, on_error: OnError) -> Records:
    """Questions in `<split>_q.json`, and their answers in `<split>_a.json` beside it."""
    answers_path = path.with_stem(path.stem.removesuffix("_q") + "_a")
    answers = {}
    for line, row in read_rows(answers_path, on_error):
        with reading(answers_path, line, on_error):
            kind = _ACTIVITYNET_QA_TYPES[_index(row["type"], len(_ACTIVITYNET_QA_TYPES))]
            answers[row["question_id"]] = {"answer": row["answer"], "type": kind}
    for line, row in read_rows(path, on_error):
        with reading(path, line, on_error):
            if row["question_id"] not in answers:
                raise ValueError(f"question {row['question_id']} has no answer in {answers_path.name}")
            fields = {"id": row["question_id"], "video": f"v_{video_name(row['video_name'])}.mp4"}
            yield line, fields | {"question": row["question"]} | answers[row["question_id"]]


def msvd_qa(path: Path, on_error: OnError) -> Records:
    """`youtube_mapping.txt`, where it lies beside the questions, turns video numbers into the clips' names."""
    mapping = path.with_name("youtube_mapping.txt")
    names = {text.split()[-1]: text.split()[0] for _, text in read_lines(mapping)} if mapping.exists() else {}
    return _short_answers(path, on_error, "vid", ".avi", names)


def msrvtt_qa(path: Path, on_error: OnError) -> Records:
    """Laid out like MSVD-QA."""
    return _short_answers(path, on_error, "video", ".mp4", {})


def _short_answers(path: Path, on_error: OnError, prefix: str, suffix: str, names: Mapping[str, str]) -> Records:
    """The official rows have `id` and `video_id`. Mirrors have `video_name`, and often no id."""
    for index, (line, row) in enumerate(read_rows(path, on_error)):
        with reading(path, line, on_error):
            video = video_name(row["video_name"]) if "video_name" in row else prefix + video_name(row["video_id"])
            question = to_text(row["question"])
            fields = {"id": row.get("id", index), "video": names.get(video, video).removesuffix(suffix) + suffix}
            kind = question.partition(" ")[0].lower()
            yield line, fields | {"question": question, "answer": row["answer"], "type": kind}


def _first(row: Row, *keys: str) -> Any:
    return row[next((key for key in keys if key in row), keys[0])]
