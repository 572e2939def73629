"""A comparison's run and its folder. The methods take turns on each case, so that a busy machine slows all alike."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from divid.data.values import choose
from divid.evaluation.candidate import describe, seeded
from divid.evaluation.compare.asking import Asker, Outcome
from divid.evaluation.compare.cases import Case, cases_of
from divid.evaluation.compare.latency import Timer
from divid.evaluation.compare.methods import NAMES, Contender, Workload, methods_of, read_varied
from divid.evaluation.compare.summary import summarise
from divid.inference.model import VideoModel
from divid.inference.settings import load_with
from divid.plots.comparison import draw_comparison
from divid.plots.figure import check_figure_path
from divid.progress import progress, track
from divid.searching.encoder import Matcher
from divid.storage.disk_cache import digest
from divid.storage.files import remove, write_json, write_text
from divid.storage.run_folder import RunFolder
from divid.tables import Row
from divid.video.types import Clip

_VERSION = 1
_VIDEOS_TO_MATCH_ON = 3


class _Folder(RunFolder):
    """One file for each method on each case. So a later run may add videos, signs, methods and settings."""

    kind, option = "comparison", "--out"
    record_name = "comparison.json"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.results, self.chart = path / "results.json", path / "chart.svg"

    def has_results(self) -> bool:
        return any(self.path.glob("outcomes/[!.]*.json"))

    def file(self, case: Case, method: Contender) -> Path:
        return self.path / "outcomes" / f"{digest(case.key, method.key)[:20]}.json"

    def frames_within(
        self,
        timer: Timer,
        settings: Mapping[str, Any],
        ours: VideoModel,
        full: VideoModel,
        aks: Callable[[int], VideoModel] | None,
    ) -> list[int]:
        """Times vary, so the counts are measured once and recorded."""
        known, key, needed = self.record().get("frames_within", {}), digest(settings), 1 + (aks is not None)
        if len(earlier := known.get(key, [])) < needed:
            known[key] = earlier + timer.frames_within(ours, full, aks)[len(earlier) :]
            self.note(frames_within=known)
        return known[key][:needed]

    def read(self, case: Case, method: Contender) -> Outcome | None:
        if not (file := self.file(case, method)).exists():
            return None
        try:
            return Outcome.model_validate_json(file.read_bytes())
        except ValidationError:
            warnings.warn(f"{file}: is damaged, so its case runs again", stacklevel=1)
            return None


def compare(
    inputs: Sequence[Path],
    out: Path,
    *,
    model: str | None,
    methods: Sequence[str],
    vary: Mapping[str, str],
    frames: int | None,
    signs: int,
    max_new_tokens: int,
    encoder: str | None,
    device: str | None,
    dtype: str | None,
    plots: bool,
) -> list[Row]:
    """Run or resume, and give a row for each method. The arguments are the command's."""
    wanted, varied = [choose(name, NAMES, "method") for name in methods or NAMES], read_varied(vary)
    if "prune_layers" in varied and "aim" not in wanted:
        raise ValueError("--vary prune_layers: that is a setting of AIM, which --method leaves out")
    (folder := _Folder(out)).check_ours()
    if plots:
        check_figure_path(folder.chart)
    cases = cases_of(inputs, signs)

    def load(settings: dict[str, Any]) -> VideoModel:
        with seeded():  # A setting may add weights that the checkpoint lacks.
            return load_with(model, ({"num_frames": frames} if frames else {}) | settings, device=device, dtype=dtype)

    source = load({"framework": "full"})
    identity: dict[str, Any] = {"frames": source.processor.num_frames, "max_new_tokens": max_new_tokens}
    identity |= {"threads": torch.get_num_threads()} | describe(source)
    if "aks" in wanted:
        identity["encoder"] = digest(Matcher(encoder, source.model.device).identity)
    with folder.claim(folder.record().get(folder.identity_key, {}) | identity):  # A run without AKS keeps its encoder.
        timed = [
            Workload(case.shown(_read(source, case)), case.questions[0].worded(source.processor.prompts))
            for case in [case for case in cases if case.first][:_VIDEOS_TO_MATCH_ON]
        ]
        timer = Timer(timed, max_new_tokens, encoder)
        with progress("Matching the budgets"):
            compared = methods_of(source, load, wanted, varied, timed[0], partial(folder.frames_within, timer))
        remove(folder.results, folder.chart)  # Neither may go stale.
        asker = Asker([method.loaded for method in compared], max_new_tokens, encoder)
        outcomes = _run(asker, compared, cases, folder)
        rows = [summarise(method, cases, own, outcomes[0]) for method, own in zip(compared, outcomes, strict=True)]
        write_json(folder.results, {"version": _VERSION, "rows": rows})
        if plots:
            draw_comparison(rows, folder.chart)
    return rows


def _read(source: VideoModel, case: Case) -> Clip:
    return source.processor.reader.read(case.source, start=case.start, end=case.end)


def _run(asker: Asker, methods: Sequence[Contender], cases: Sequence[Case], folder: _Folder) -> list[list[Outcome]]:
    """Each method's outcome on each case. The source comes first."""
    outcomes: list[list[Outcome]] = [[] for _ in methods]
    clip = None
    for case in track(cases, "Comparing"):
        if case.first:
            asker.memory.clear()
            clip = None
        for method, own in zip(methods, outcomes, strict=True):
            if (outcome := folder.read(case, method)) is None:
                clip = clip or _read(methods[0].loaded, case)
                sources = None if method is methods[0] else outcomes[0][-1]
                outcome = asker.outcome(method.loaded, case, case.shown(clip), sources)
                write_text(folder.file(case, method), outcome.model_dump_json())
            own.append(outcome)
    return outcomes
