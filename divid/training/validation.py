"""Figures on held-out samples: their loss, and what `divid score` makes of the model's own answers."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from divid.data.predictions import Prediction
from divid.data.samples import Sample
from divid.data.spans import parse_spans
from divid.evaluation.benchmark import Benchmark
from divid.evaluation.scoring import score
from divid.model.batch import IGNORED
from divid.model.processing import DividProcessor
from divid.model.prompt import Tokens
from divid.training.dataset import Item

_SCORED_TASKS = ("grounding", "grounded_qa", "qa")
SPAN_TASKS = ("grounding", "grounded_qa")
VIDEOS_PROBED = 4  # Their questions show whether a model writes spans.
_SPARE_TOKENS = 16


def questions_of(item: Item, tasks: Sequence[str] = _SCORED_TASKS) -> Item:
    """The item's samples of these tasks, each cut off where its answer begins."""
    asked = [pair for pair in zip(item.samples, item.sequences, strict=True) if pair[0].task in tasks]
    return replace(item, samples=[sample for sample, _ in asked], sequences=[prompt_of(tokens) for _, tokens in asked])


def longest_answer(item: Item) -> int:
    """How many tokens the model may write: enough for twice the longest true answer."""
    pairs = zip(item.samples, item.sequences, strict=True)
    lengths = [len(tokens.ids) - tokens.labels.count(IGNORED) for s, tokens in pairs if s.task in _SCORED_TASKS]
    return 2 * max(lengths, default=0) + _SPARE_TOKENS


def answer(model: PreTrainedModel, processor: DividProcessor, batch: dict[str, Any], max_new_tokens: int) -> list[str]:
    """The model's greedy answer to each prompt of a batch."""
    inputs = {name: tensor.to(model.device) for name, tensor in batch.items() if name != "labels"}
    written = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)[:, batch["input_ids"].shape[1] :]
    return [text.strip() for text in processor.tokenizer.batch_decode(written, skip_special_tokens=True)]


def writes_spans(answers: Sequence[str]) -> bool:
    """Whether most of these answers, to questions that ask for spans, have one."""
    with_span = sum(any(start < end for start, end in parse_spans(text)) for text in answers)
    return with_span > len(answers) / 2


def metrics(samples: list[Sample], predictions: list[Prediction]) -> dict[str, float]:
    """In percent. A sample with no prediction, or with none that can be read, counts as wrong."""
    if not (scored := [sample for sample in samples if sample.task in _SCORED_TASKS]):
        return {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"divid\.evaluation")  # Early in a run, most answers are nonsense.
        report = score(Benchmark("samples", "all", Path(scored[0].file or ""), scored), predictions)
    return dict(report.metrics)


def prompt_of(tokens: Tokens) -> Tokens:
    """A sequence up to its last answer."""
    end = len(tokens.voters) - tokens.voters[::-1].index(True)
    return replace(tokens, ids=tokens.ids[:end], voters=tokens.voters[:end], labels=tokens.labels[:end])
