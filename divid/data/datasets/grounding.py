"""Published files that pair a sentence or a label with spans."""

from collections import Counter
from pathlib import Path

from divid.data.datasets.records import Records, reading, video_name, whole
from divid.data.json_files import Row, read_entries, read_rows
from divid.data.text_files import OnError, read_csv, read_lines
from divid.data.values import choose, to_seconds, to_spans, to_text

SALIENCY = "qvhighlights_saliency"  # The key in `meta` of the rated 2-second clips, and of each rater's scores.

_DIDEMO_CHUNK_S = 5
_DIDEMO_SHOWN_S = 30  # Its annotators saw no more of a video, so what happens later has no label.


def charades_sta(path: Path, on_error: OnError) -> Records:
    """Lines of `VIDEO START END##sentence`. Durations come from Charades' own tables, where they lie beside it."""
    durations = {}
    for table in sorted(path.parent.glob("Charades_v1_t*.csv")):
        for line, row in read_csv(table, ["id", "length"], on_error):
            with reading(table, line, on_error):
                durations[row["id"]] = to_seconds(row["length"])
    for index, (line, text) in enumerate(read_lines(path)):
        with reading(path, line, on_error):
            moment, _, sentence = text.partition("##")
            if len(moment.split()) != 3 or not sentence:
                raise ValueError(f"expected 'VIDEO START END##sentence', not {text!r:.60}")
            video, *span = moment.split()
            fields = {"id": index, "video": f"{video}.mp4", "duration": durations.get(video)}
            yield line, fields | {"query": sentence, "spans": span}


def activitynet_captions(path: Path, on_error: OnError) -> Records:
    """An object of videos, each with parallel lists of timestamps and sentences."""
    for line, video, entry in read_entries(path):
        with reading(path, line, on_error):
            spans, sentences = to_spans(entry["timestamps"]), entry["sentences"]
            if not isinstance(sentences, list) or len(spans) != len(sentences):
                raise ValueError(f"{video} needs one sentence for each of its {len(spans)} timestamps")
            fields = {"video": f"{video_name(video)}.mp4", "duration": entry["duration"]}
            for index, (span, sentence) in enumerate(zip(spans, sentences, strict=True)):
                yield line, fields | {"id": f"{video}_{index}", "query": sentence, "spans": span}


def didemo(path: Path, on_error: OnError) -> Records:
    """Each annotator names a first and a last 5-second chunk. The commonest pair wins, and a tie goes to the first."""
    for line, row in read_rows(path, on_error):
        with reading(path, line, on_error):
            first, last = Counter(to_spans(row["times"])).most_common(1)[0][0]
            span = first * _DIDEMO_CHUNK_S, (last + 1) * _DIDEMO_CHUNK_S
            fields = {"id": row["annotation_id"], "video": row["video"], "end": _DIDEMO_SHOWN_S}
            yield line, fields | {"query": row["description"], "spans": span}


def hacs(path: Path, on_error: OnError, subset: str) -> Records:
    """One sample for each action in a video, with all its segments. Paths are those of HACS's download script."""
    for line, video, entry in read_entries(path, under="database"):
        with reading(path, line, on_error):
            if choose(to_text(entry["subset"]), ["training", "validation", "testing"], "subset") != subset:
                continue
            segments: dict[str, list[object]] = {}
            for annotation in entry["annotations"]:
                segments.setdefault(to_text(annotation["label"]), []).append(annotation["segment"])
            for index, (label, spans) in enumerate(segments.items()):
                fields = {"id": f"{video}_{index}", "video": f"{label.replace(' ', '_')}/v_{video_name(video)}.mp4"}
                yield line, fields | {"duration": entry["duration"], "query": label, "spans": spans}


def qvhighlights(path: Path, on_error: OnError) -> Records:
    """Moment-DETR's JSON Lines."""
    for line, row in read_rows(path, on_error):
        with reading(path, line, on_error):
            fields = {"id": row["qid"], "video": f"{video_name(row['vid'])}.mp4", "duration": row["duration"]}
            meta = {SALIENCY: _saliency(row)} if row.get("saliency_scores") else {}
            yield line, fields | {"query": row["query"], "spans": row["relevant_windows"], "meta": meta}


def _saliency(row: Row) -> dict[str, object]:
    clips = [whole(clip) for clip in row["relevant_clip_ids"]]
    scores = [[whole(score) for score in own] for own in row["saliency_scores"]]
    if len(clips) != len(scores) or len(set(map(len, scores))) != 1 or not scores[0]:
        raise ValueError("saliency_scores needs each rater's score for each of relevant_clip_ids")
    if 2 * (max(clips) + 1) > to_seconds(row["duration"]):
        raise ValueError(f"clip {max(clips)} of relevant_clip_ids ends after the video")
    return {"clips": clips, "scores": scores}
