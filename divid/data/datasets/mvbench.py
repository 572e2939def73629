"""MVBench's twenty files of questions, one for each task."""

import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from divid.data.datasets.records import Records, reading, video_name
from divid.data.json_files import Row, read_rows
from divid.data.text_files import OnError
from divid.data.values import to_seconds, to_text

_STAR, _STA, _TVQA = "star/Charades_v1_480", "sta/sta_video", "tvqa/frames_fps3_hq"
_CLEVRER, _PERCEPTION = "clevrer/video_validation", "perception/videos"
_TVQA_FPS = 3
_INSTANT_S = 0.001

# Each task's file, with the task's published name and the folder of its videos.
TASKS = {
    "action_sequence": ("Action Sequence", _STAR),
    "action_prediction": ("Action Prediction", _STAR),
    "action_antonym": ("Action Antonym", "ssv2_video"),
    "fine_grained_action": ("Fine-grained Action", "Moments_in_Time_Raw/videos"),
    "unexpected_action": ("Unexpected Action", "FunQA_test/test"),
    "object_existence": ("Object Existence", _CLEVRER),
    "object_interaction": ("Object Interaction", _STAR),
    "object_shuffle": ("Object Shuffle", _PERCEPTION),
    "moving_direction": ("Moving Direction", _CLEVRER),
    "action_localization": ("Action Localization", _STA),
    "scene_transition": ("Scene Transition", "scene_qa/video"),
    "action_count": ("Action Count", _PERCEPTION),
    "moving_count": ("Moving Count", _CLEVRER),
    "moving_attribute": ("Moving Attribute", _CLEVRER),
    "state_change": ("State Change", _PERCEPTION),
    "fine_grained_pose": ("Fine-grained Pose", "nturgbd"),
    "character_order": ("Character Order", _PERCEPTION),
    "egocentric_navigation": ("Egocentric Navigation", "vlnqa"),
    "episodic_reasoning": ("Episodic Reasoning", _TVQA),
    "counterfactual_inference": ("Counterfactual Inference", _CLEVRER),
}


def mvbench(folder: Path, on_error: OnError) -> Records:
    """All twenty."""
    files = {task: folder / f"{task}.json" for task in TASKS}
    if lacking := [file.name for file in files.values() if not file.exists()]:
        raise FileNotFoundError(f"{folder}: lacks {', '.join(lacking)}; fetch all 20, or choose one task with --split")
    for task, file in files.items():
        yield from ((line, fields | {"file": file}) for line, fields in mvbench_task(file, on_error, task))


def mvbench_task(path: Path, on_error: OnError, task: str) -> Records:
    """A JSON array whose `answer` is a candidate's text. Where that comes twice, the last is the right one."""
    name, folder = TASKS[task]
    for index, (line, row) in enumerate(read_rows(path, on_error)):
        with reading(path, line, on_error):
            if not isinstance(row["candidates"], list):
                raise ValueError(f"candidates must be a list, not {row['candidates']!r:.60}")
            fields = {"id": f"{task}_{index}", "question": row["question"], "options": row["candidates"], "type": name}
            yield line, fields | {"answer": _last_letter(row["answer"], row["candidates"])} | _shown(row, folder)


def _last_letter(answer: object, candidates: Iterable[Any]) -> str:
    letters = dict(zip(map(to_text, candidates), string.ascii_uppercase, strict=False))
    if to_text(answer) not in letters:
        raise ValueError(f"the answer {answer!r:.60} is none of the candidates")
    return letters[to_text(answer)]


def _shown(row: Row, folder: str) -> dict[str, Any]:
    """The video and its window. The official loader takes frames between the bounds, in whichever order they come."""
    video: Any = f"{folder}/{video_name(row['video'])}"
    if folder not in (_STAR, _STA, _TVQA):
        return {"video": video}
    bounds = [to_seconds(row[key]) for key in ("start", "end")]
    if folder == _TVQA:  # It takes 00001.jpg to appear at 1/3 s, and Divid's first frame appears at 0.
        video = [{"path": video, "fps": _TVQA_FPS}]
        bounds = [(round(time * _TVQA_FPS) - 1) / _TVQA_FPS for time in bounds]
    start, end = sorted(max(time, 0.0) for time in bounds)
    return {"video": video, "start": start, "end": max(end, start + _INSTANT_S)}
