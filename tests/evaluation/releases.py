"""Made-up files in the layouts of Video-MME's and MVBench's releases, and made-up predictions for QVHighlights."""

import random

import pyarrow as pa
import pyarrow.parquet as pq

from divid.data.datasets.mvbench import TASKS
from tests.data.rows import write_rows


def videomme(folder):
    """Three videos, one of each length, with two questions each. The right answers are B, then C."""
    rows = [
        {"video_id": f"00{n}", "duration": length, "domain": domain, "sub_category": kind, "url": "", "videoID": name}
        | {"question_id": f"00{n}-{q}", "task_type": task, "question": f"Why {q}?", "answer": answer}
        | {"options": ["A. Rain.", "B. Sun.", "C. A. A. Milne.", "D. 4."]}
        for n, length, domain, kind, name in [
            (1, "short", "Knowledge", "Law", "-a"),
            (2, "medium", "Knowledge", "Astronomy", "b"),
            (3, "long", "Life Record", "Food", "c"),
        ]
        for q, task, answer in [(1, "OCR Problems", "B"), (2, "Counting Problem", "C")]
    ]
    (folder / "videomme").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "videomme/test-00000-of-00001.parquet")
    return folder


def mvbench(folder):
    """One question a task. Its right answer is B."""
    (folder / "json").mkdir(parents=True)
    for task in TASKS:
        row = {"video": "v.mp4", "question": "Why?", "candidates": ["Rain.", "Sun.", "Wind."], "answer": "Sun."}
        row |= {"start": 2.0, "end": 6.1} | ({"video": "show_clip_01", "fps": 3} if "episodic" in task else {})
        write_rows(folder / f"json/{task}.json", [row])
    return folder


def qvhighlights_submission(rows):
    """With equal scores, scores out of order, over ten spans, and too few and too many clips."""
    draw = random.Random(0).random
    for row in rows:
        true, spans = row["relevant_windows"], []
        for _ in range(1 + int(13 * draw())):
            start, end = true[int(len(true) * draw())] if draw() < 0.7 else (100 * draw(), 100 + 50 * draw())
            grain, slip = (1, 0.1)[draw() < 0.5], (end - start) * 0.6 * draw()
            ends = sorted(grain * round((time + slip * (2 * draw() - 1)) / grain) for time in (start, end))
            spans.append([*ends, round(draw(), 1)])
        rated = dict(zip(row["relevant_clip_ids"], map(sum, row["saliency_scores"]), strict=True))
        count, decimals = row["duration"] // 2 + (0, 0, 0, -9, 4)[int(5 * draw())], int(3 * draw())
        clips = [round(rated.get(clip, 0) / 12 + 2 * draw() - 1.2, decimals) for clip in range(count)]
        yield {"qid": row["qid"], "pred_relevant_windows": spans, "pred_saliency_scores": clips}
