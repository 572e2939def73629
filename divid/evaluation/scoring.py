"""Scoring predictions against a benchmark."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from divid.data.datasets.questions import RIGHT_LETTER
from divid.data.predictions import Prediction
from divid.data.prompts import Prompts
from divid.data.samples import Sample, refuse_index
from divid.data.spans import parse_spans
from divid.data.tasks import to_messages
from divid.evaluation.answers import normalise, parse_answer, parse_choice
from divid.evaluation.benchmark import Benchmark, whole_of
from divid.evaluation.judge import Case, Judge, read_verdict
from divid.evaluation.metrics import Values, best_iop
from divid.evaluation.report import Report, summarise
from divid.evaluation.rules import Outcomes, Rules
from divid.storage.versions import located

_UNKNOWN_OPTIONS = ("",) * 4  # ReXTime's scorer file has the right letter, from A to D, and no options.


def parse_prediction(sample: Sample, prediction: Prediction) -> Prediction:
    """The prediction as it is scored: its text is parsed for what the sample asks and the prediction lacks.

    An answer to a question with options becomes a letter, or None. Spans are not clipped: no official scorer does that.
    """
    spans, text = prediction.spans, prediction.text
    if spans is None and text is not None and wants_spans(sample):
        spans = tuple(parse_spans(text))
    answer = prediction.answer
    if options := _options(sample):
        if answer in options:
            with located(prediction.where):
                refuse_index(answer, len(options))
        answer = parse_choice((text or "") if answer is None else answer, options)
    elif answer is None and text is not None and _wants_free_answer(sample):
        answer = parse_answer(text, grounded=wants_spans(sample))
    return replace(prediction, spans=spans, answer=answer)


def score(benchmark: Benchmark, predictions: Iterable[Prediction], *, judge: Judge | None = None) -> Report:
    """Score predictions by the benchmark's official rules. A missing or unparsable one counts as wrong, with a warning.

    Free answers get `Acc` and `Score` only from a `judge`.
    """
    samples, rules = benchmark.samples, benchmark.rules
    free = [index for index, sample in enumerate(samples) if _wants_free_answer(sample)]
    check_judge(benchmark, judge)
    given = _by_id(benchmark, predictions)
    parsed = [parse_prediction(sample, given.get(sample.id) or Prediction(sample.id)) for sample in samples]
    named = np.full(len(samples), np.nan)
    if rules.letters_in is not None:
        parsed, named = _read_officially(rules.letters_in, samples, given, parsed)
    with_spans, with_answers = _parts_to_score(samples, list(given.values()), parsed)

    rows, unparsable = [], []
    for sample, prediction in zip(samples, parsed, strict=True):
        needs_spans = with_spans and wants_spans(sample)
        needs_answer = with_answers and bool(_options(sample) or _wants_free_answer(sample))
        rows.append(_outcome(sample, prediction, rules, needs_spans, needs_answer))
        if sample.id in given and ((needs_spans and not prediction.spans) or (needs_answer and not prediction.answer)):
            unparsable.append(prediction)
    outcomes = Outcomes(*np.array(rows).T, named=named)  # type: ignore[misc]

    counts = {"missing": len(samples) - len(given), "unparsable": len(unparsable)}
    if counts["missing"]:
        first = next(sample.id for sample in samples if sample.id not in given)
        _warn(f"{counts['missing']:,} of {len(samples):,} questions have no prediction and count as wrong", repr(first))
    if unparsable:
        what = f"{len(unparsable):,} predictions lack a readable span or answer, which counts as wrong"
        _warn(what + rules.unparsable_note, unparsable[0].where)
    if backwards := [one for one in parsed if any(end < start for start, end in one.spans or ())]:
        fate = "is swapped" if rules.swaps_reversed else "counts as empty"
        _warn(
            f"{len(backwards):,} predictions have a span that ends before it starts, which {fate}", backwards[0].where
        )
    if free and with_answers:
        if judge is None:
            warnings.warn("free answers get Acc and Score only from a judge; pass --judge-url", stacklevel=1)
        else:
            counts["unreadable_verdicts"] = _add_verdicts(judge, free, samples, parsed, outcomes)
    values = {name: metric(outcomes) for name, metric in rules.metrics.items()}
    if rules.ranking is not None:
        values |= rules.ranking(samples, parsed)
    return summarise(benchmark, values, counts, None if judge is None else judge.model)


def check_judge(benchmark: Benchmark, judge: Judge | None) -> None:
    """Refuse a judge that would have nothing to do."""
    if judge is not None and not any(map(_wants_free_answer, benchmark.samples)):
        raise ValueError(f"{benchmark.file}: has no free answers to judge; leave the judge out")


def wants_spans(sample: Sample) -> bool:
    """Whether the model must find the sample's spans. A caption's are given."""
    return sample.task in ("grounding", "grounded_qa")


def _wants_free_answer(sample: Sample) -> bool:
    return sample.query is None and not sample.options


def _options(sample: Sample) -> Sequence[str]:
    return sample.options or (_UNKNOWN_OPTIONS if RIGHT_LETTER in sample.meta else ())


def _warn(what: str, first: str) -> None:
    warnings.warn(f"{what}; the first is {first}", stacklevel=1)


def _by_id(benchmark: Benchmark, predictions: Iterable[Prediction]) -> dict[str, Prediction]:
    given: dict[str, Prediction] = {}
    for prediction in predictions:
        if prediction.id in given:
            raise ValueError(f"{prediction.where}: duplicate id {prediction.id!r}; keep one of the two")
        given[prediction.id] = prediction
    ids = {sample.id for sample in benchmark.samples}
    if given.keys() == ids or (benchmark.rules.splits_are_parts and given.keys() <= ids):
        return given
    unknown = [prediction for prediction in given.values() if prediction.id not in ids]
    if benchmark.rules.splits_are_parts and given.keys() & ids:
        known = {sample.id for sample in whole_of(benchmark).samples}
        if not (unknown := [prediction for prediction in unknown if prediction.id not in known]):
            return {id: prediction for id, prediction in given.items() if id in ids}
    # Charades-STA's ids are line numbers, so those of one split are valid in the other: only the whole set tells.
    for other in benchmark.other_splits():
        other_ids = {sample.id for sample in other.samples}
        if given.keys() == other_ids or (unknown and given.keys() <= other_ids):
            first = next(iter(unknown or given.values()))
            raise ValueError(
                f"{first.where}: these ids belong to the split {other.split!r}, not {benchmark.split!r}; "
                f"pass --split {other.split}"
            )
    if unknown:
        raise ValueError(
            f"{unknown[0].where}: unknown id {unknown[0].id!r} ({len(unknown):,} of {len(given):,} are not in "
            f"{benchmark.file.name}, whose ids look like {benchmark.samples[0].id!r}); "
            "is this the right benchmark and split?"
        )
    return given


def _read_officially(
    letters_in: Callable[[str], list[str]],
    samples: list[Sample],
    given: dict[str, Prediction],
    parsed: list[Prediction],
) -> tuple[list[Prediction], Values]:
    """`parsed`, with each letter that came from a text read as the benchmark's own scorer reads it; and how many."""
    named = np.full(len(samples), np.nan)
    official: list[Prediction] = []
    gained: list[Prediction] = []
    lost: list[Prediction] = []
    for index, (sample, ours) in enumerate(zip(samples, parsed, strict=True)):
        if ours.text is None or given[sample.id].answer is not None:
            official.append(ours)
            continue
        named[index] = len(letters := letters_in(ours.text))
        official.append(replace(ours, answer=sample.answer if sample.answer in letters else next(iter(letters), None)))
        if (sample.answer in letters) != (sample.answer == ours.answer):
            (gained if sample.answer in letters else lost).append(ours)
    if gained or lost:
        what = f"letters are read as the official scorer reads them: it credits {len(gained):,} texts"
        _warn(
            f"{what} that Divid's own reading would not, and refuses {len(lost):,} that it would",
            (gained + lost)[0].where,
        )
    return official, named


def _parts_to_score(samples: list[Sample], given: list[Prediction], parsed: list[Prediction]) -> tuple[bool, bool]:
    """Whether to score spans, and answers. A model that tried only one of the two gets no zero for the other."""
    any_text = any(prediction.text is not None for prediction in given)
    spans = any_text or any(prediction.spans is not None for prediction in given)
    answers = any(prediction.answer is not None for prediction in given + parsed)
    answers |= any_text and any(sample.query is None for sample in samples)
    has_both = any(map(wants_spans, samples)) and any(_options(one) or _wants_free_answer(one) for one in samples)
    if spans == answers or not has_both:
        return True, True
    lacking = "an answer" if spans else "spans"
    warnings.warn(f"no prediction has {lacking}, so the metrics that need that are left out", stacklevel=1)
    return spans, answers


def _outcome(sample: Sample, prediction: Prediction, rules: Rules, spans: bool, answer: bool) -> tuple[float, ...]:
    iou = iop = right = exact = np.nan
    if spans:
        predicted = [sorted(span) if rules.swaps_reversed else span for span in prediction.spans or ()]
        iou, iop = rules.iou(predicted, sample.spans), best_iop(predicted, sample.spans)
    if answer and _options(sample):
        letter = prediction.answer
        if letter and rules.compares_option_text:
            letter = chr(ord("A") + sample.options.index(sample.options[ord(letter) - ord("A")]))
        right = letter == (sample.answer or sample.meta[RIGHT_LETTER])
    elif answer:
        exact = normalise(prediction.answer or "") == normalise(_case(sample, "").reference)
    return iou, iop, right, exact, np.nan


def _case(sample: Sample, answer: str) -> Case:
    if sample.question is not None and sample.answer is not None:
        return Case(sample.question, sample.answer, answer)
    *_, asked, reference = to_messages(sample, Prompts())
    return Case(asked["content"], reference["content"], answer)


def _add_verdicts(
    judge: Judge, free: list[int], samples: list[Sample], parsed: list[Prediction], outcomes: Outcomes
) -> int:
    """Put the judge's verdicts on the `free` questions into `outcomes`. Returns how many could not be read."""
    outcomes.right[free] = outcomes.score[free] = 0  # No answer needs no judge.
    cases = {index: _case(samples[index], answer) for index in free if (answer := parsed[index].answer)}
    unreadable = []
    for index, reply in zip(cases, judge.replies(list(cases.values())), strict=True):
        verdict = read_verdict(reply)
        outcomes.right[index], outcomes.score[index] = verdict or (np.nan, np.nan)
        if verdict is None:
            unreadable.append(f"{reply!r:.200}, for {samples[index].id!r}")
    if unreadable:
        what = f"{len(unreadable):,} of the judge's {len(cases):,} replies cannot be read"
        _warn(f"{what}, and their questions are left out of Acc and Score", unreadable[0])
    if cases and len(unreadable) == len(cases):  # The zeros of the unanswered questions alone are not an accuracy.
        outcomes.right[free] = outcomes.score[free] = np.nan
    return len(unreadable)
