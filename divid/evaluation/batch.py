"""`divid batch`: samples with no answers in, predictions out. Each is answered as `divid ask` or `ground` would."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from divid.data.predictions import Prediction, read_predictions, write_predictions
from divid.data.samples import Sample, read_samples
from divid.evaluation.groups import Group, group_by_video, system_message, unless_unreadable
from divid.evaluation.results import OutputFolder, Result, VideoResults
from divid.evaluation.scoring import parse_prediction
from divid.hub.errors import ModelError
from divid.storage.disk_cache import digest
from divid.storage.files import check_file_place, check_not_an_input, remove

if TYPE_CHECKING:
    from divid.inference.answer import Answer
    from divid.inference.model import VideoModel
    from divid.inference.video import Video


class _Folder(OutputFolder):
    """It lies beside the output until every row has its answer, so that a run can resume, or mend some rows."""

    kind = "batch"

    def is_done(self, group: Group) -> bool:
        """Rows and videos may have been mended since, and then they are answered again."""
        stored = self.read(group)
        return stored is not None and all(map(Path.exists, group.paths)) and stored.stamp == _stamp(group)


def batch(
    questions: Path,
    out: Path,
    model: str | None,
    *,
    videos: Path | None,
    device: str | None,
    settings: Mapping[str, Any],
    opening: Mapping[str, Any],
    generation: Mapping[str, Any],
) -> list[str]:
    """Run or resume, and write the predictions. Returns what is wrong with each row that has none.

    `opening` is for `VideoModel.open`, and `generation` for `Video.ask`.
    """
    check_file_place(out)
    check_not_an_input(out, [questions])
    if out.exists() and out.stat().st_size:
        _check_replaceable(out)
    problems = list[str]()
    samples = read_samples(questions, videos, on_error=lambda error: problems.append(str(error)), labelled=False)
    problems += [
        f'{one.where}: needs a "video", and a question, a query or messages' for one in samples if not _asks(one)
    ]
    groups, folder = group_by_video(filter(_asks, samples)), _Folder(out.with_name(f"{out.name}.partial"))
    if not groups:
        raise ValueError("\n".join([f"{questions}: no row can be answered", *problems[:10]]))
    folder.check_ours()

    from divid.evaluation.candidate import describe, load_candidate
    from divid.evaluation.ranks import join_ranks
    from divid.evaluation.runner import answered
    from divid.inference.schema import Schema

    with join_ranks() as ranks:
        candidate = load_candidate(model, device, None, settings)
        if generation.get("schema") is not None:
            Schema(generation["schema"], candidate)  # It is refused now, and not for each row.
        record = describe(candidate) | dict(opening) | dict(generation)
        with answered(ranks, _Asker(candidate, opening, generation), groups, folder, record) as unreadable:
            problems += ranks.from_first(partial(_write, out, samples, groups, folder, unreadable))
        ranks.from_first(lambda: None if problems else remove(folder.path))
    return problems


@dataclass(frozen=True)
class _Asker:
    model: "VideoModel"
    opening: Mapping[str, Any]
    generation: Mapping[str, Any]

    def run(self, groups: Sequence[Group]) -> Iterator[VideoResults | str]:
        return (unless_unreadable(group, partial(self._answer, group)) for group in groups)

    def _answer(self, group: Group) -> VideoResults:
        first, stamp = group.first, _stamp(group)
        assert first.source is not None
        own = {"start": first.start, "end": first.end, "system": system_message(first)}
        own |= {"subtitles": first.subtitles} if self.opening["speech"] else {}
        video = self.model.open(first.source, **own, **self.opening)  # type: ignore[arg-type]
        asked = [sample for sample in group.samples if sample.question is not None]
        answers: dict[str, Answer] = {}
        try:
            texts = [self._worded(sample) for sample in asked]
            answers.update(zip((sample.id for sample in asked), video.ask_many(texts, **self.generation), strict=True))
        except ModelError:
            raise
        except ValueError:  # One of them is bad. They are asked again below, each by itself.
            pass
        results = [self._result(sample, answers.get(sample.id), video) for sample in group.samples]
        return VideoResults(stamp=stamp, duration=video.duration, results=results)

    def _result(self, sample: Sample, answer: "Answer | None", video: "Video") -> Result:
        try:
            answer = answer or self._ask(sample, video)
        except ModelError:
            raise
        except ValueError as error:
            return Result(id=sample.id, question="", text="", truncated=False, problem=str(error))
        return Result(
            id=sample.id,
            **{name: getattr(answer, name) for name in ("question", "text", "truncated", "spans", "source")},
        )

    def _ask(self, sample: Sample, video: "Video") -> "Answer":
        if sample.query is not None:
            return video.ground(sample.query)
        if sample.question is not None:
            return video.ask(self._worded(sample), **self.generation)
        texts = [message.content for message in sample.messages if message.role != "system"]
        *earlier, question = texts if len(texts) % 2 else texts[:-1]
        return video.chat(list(zip(earlier[::2], earlier[1::2], strict=True))).ask(question, **self.generation)

    def _worded(self, sample: Sample) -> str:
        return self.model.processor.prompts.ask_question(str(sample.question), sample.options)


def _asks(sample: Sample) -> bool:
    return sample.video is not None and sample.caption is None


def _stamp(group: Group) -> str:
    if absent := [path for path in group.paths if not path.exists()]:
        raise FileNotFoundError(f"the video {absent[0]} does not exist")
    return digest(
        group.stamp(), [one.with_paths(lambda path: Path(path).name).model_dump_json() for one in group.samples]
    )


def _check_replaceable(out: Path) -> None:
    try:
        if not any(one.meta.keys() - {"truncated", "source"} for one in read_predictions(out)):
            return
    except ValueError:
        pass
    raise FileExistsError(f"{out}: holds something other than predictions, and would be lost; choose another --out")


def _write(
    out: Path, samples: list[Sample], groups: list[Group], folder: _Folder, unreadable: dict[str, str]
) -> list[str]:
    """In the order of the questions. Returns the problems of the rows that are left out."""
    predictions, problems = dict[str, Prediction](), list[str]()
    for group in groups:
        if group.name in unreadable:
            cause = unreadable[group.name].removeprefix(f"{group.first.where}: ")
            problems += [f"{sample.where}: {cause}" for sample in group.samples]
            continue
        if (video := folder.read(group)) is None:
            raise FileNotFoundError(f"{folder.path}: lacks the results of {group.first.where}; do all ranks share it?")
        for sample, result in zip(group.samples, video.results, strict=True):
            if result.problem is None:
                predictions[sample.id] = _prediction(sample, result)
            else:
                problems.append(f"{sample.where}: {result.problem}")
    write_predictions(out, [predictions[sample.id] for sample in samples if sample.id in predictions])
    if cut := sum("truncated" in one.meta for one in predictions.values()):
        warnings.warn(f"{cut:,} of {len(predictions):,} answers were cut short by --max-new-tokens", stacklevel=1)
    return problems


def _prediction(sample: Sample, result: Result) -> Prediction:
    meta: dict[str, object] = {"truncated": True} if result.truncated else {}
    if sample.query is not None:
        return Prediction(sample.id, tuple(result.spans), text=result.text, meta=meta | {"source": result.source})
    said = Prediction(sample.id, text=result.text, meta=meta)
    return parse_prediction(sample, said) if sample.options else said
