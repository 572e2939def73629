"""What an evaluation keeps of each video. It arrives whole or not at all, so a kill loses only the work in hand."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from divid.data.datasets.questions import RIGHT_LETTER
from divid.data.predictions import Prediction
from divid.data.samples import Sample
from divid.evaluation.groups import Group
from divid.evaluation.scoring import parse_prediction, wants_spans
from divid.storage.files import StrPath, write_text
from divid.storage.run_folder import RunFolder


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Result(_Stored):
    """One question's `Answer`, without the times that the video's questions share."""

    id: str
    question: str
    text: str
    truncated: bool
    spans: list[tuple[float, float]] = []
    source: Literal["text", "scores"] = "text"
    scores: list[float] = []
    keyframes: list[list[int]] = []  # For each layer, places in the video's `times`.
    gates: list[tuple[str, float]] = []
    problem: str | None = None  # Why `divid batch` has no answer to it.

    def prediction(self, sample: Sample) -> Prediction:
        """The row that is scored."""
        meta: dict[str, object] = {"truncated": True} if self.truncated else {}
        if not wants_spans(sample):
            return parse_prediction(sample, Prediction(self.id, text=self.text, meta=meta))
        meta["source"] = self.source
        if RIGHT_LETTER in sample.meta:  # The model saw no options, so a letter in its text is no answer.
            return Prediction(self.id, tuple(self.spans), meta=meta | {"reply": self.text})
        return parse_prediction(sample, Prediction(self.id, tuple(self.spans), text=self.text, meta=meta))


class VideoResults(_Stored):
    """One group's results, in the order of its samples. The run's settings hold the format's version too."""

    version: int = 1
    stamp: str
    duration: float | None = None
    times: list[float] = []
    results: list[Result]


class OutputFolder(RunFolder):
    """One process claims it. Any rank may then add videos."""

    kind, option = "evaluation", "--out"
    record_name, identity_key = "settings.json", "settings"

    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        self.predictions = self.path / "predictions.jsonl"
        self.metrics = self.path / "metrics.json"
        self.analysis = self.path / "analysis.json"
        self.plots = self.path / "plots"

    def has_results(self) -> bool:
        return any(self.path.glob("videos/[!.]*.json"))

    def write(self, group: Group, results: VideoResults) -> None:
        """Keep a finished video."""
        write_text(self._file(group), results.model_dump_json())

    def read(self, group: Group) -> VideoResults | None:
        """The video's results, if it is finished."""
        if not (path := self._file(group)).exists():
            return None
        try:
            stored = VideoResults.model_validate_json(path.read_bytes())
            if [result.id for result in stored.results] == [sample.id for sample in group.samples]:
                return stored
        except ValidationError:
            pass
        warnings.warn(f"{path}: is damaged, so its video does not count as done", stacklevel=1)
        return None

    def is_done(self, group: Group) -> bool:
        """Whether the video is finished. Results from another file of the same name are refused."""
        if (stored := self.read(group)) is not None and not group.has_stamp(stored.stamp):
            raise ValueError(
                f"{group.paths[0]}: is not the video that gave {self._file(group)}; "
                "remove that file to run it again, or choose another --out"
            )
        return stored is not None

    def _compare(self, before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> None:
        """Releases differ in the settings that they have. The model's hash covers whichever matter."""
        if prefix == "model.":
            before = {key: before.get(key, value) for key, value in now.items()}
        super()._compare(before, now, prefix)

    def _file(self, group: Group) -> Path:
        return self.path / "videos" / f"{group.name}.json"
