"""What a recipe would do, in words."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from divid.model.batch import IGNORED
from divid.model.processing import DividProcessor
from divid.model.prompt import Tokens
from divid.training.job import Job
from divid.training.model import part_of
from divid.training.settings import read_deepspeed

_FRAMES_SHOWN = 2


def describe(job: Job) -> str:
    """The samples, one of them decoded, the trainable weights, the batch and the steps."""
    return "\n".join([*_samples(job), "", *_example(job), "", *_weights(job), "", *_steps(job)])


def _samples(job: Job) -> Iterator[str]:
    counts, videos = job.mixture.task_counts(), job.mixture.count_videos()
    yield f"Samples: {_total(job):,} an epoch, on {videos:,} videos, in {len(job.dataset):,} items"
    for source, own in zip(job.recipe.data.train, counts, strict=True):
        tasks = ", ".join(f"{count:,} {task}" for task, count in own.items())
        yield f"  {source.file}: {tasks}" + f" (with a repeat of {source.repeat:g})" * (source.repeat != 1)
    if job.held_out is not None:
        yield f"Validation: {len(job.held_out.samples):,} samples"
    yield from (f"Skipped: {problem}" for problem in job.bad.noted)


def _total(job: Job) -> int:
    return sum(own.total() for own in job.mixture.task_counts())


def _example(job: Job) -> Iterator[str]:
    for index in range(len(job.dataset)):
        item = job.dataset[index]
        yield from (f"Skipped: {problem}" for problem in item.problems if problem not in job.bad.noted)
        job.bad.note(item.problems)
        job.bad.check()
        if item.samples:
            tokens = item.sequences[0]
            length = f"{len(tokens.ids):,} tokens of at most {job.max_length:,}"
            yield f"{item.samples[0].where}: {length}, {tokens.frames} frames"
            yield from _stretches(tokens, job.processor)
            return


def _stretches(tokens: Tokens, processor: DividProcessor) -> Iterator[str]:
    def role(place: int) -> str:
        if place < tokens.lead_tokens + tokens.video_tokens:
            return "lead" if place < tokens.lead_tokens else "video"
        return "prompt" if tokens.labels[place] == IGNORED else "LABEL"

    for name, places in groupby(range(len(tokens.ids)), role):
        ids = [tokens.ids[place] for place in places]
        text = _video_text(ids, processor) if name == "video" else processor.tokenizer.decode(ids)
        yield f"  {name:<7}{len(ids):>6,}  {text!r}"


def _video_text(ids: list[int], processor: DividProcessor) -> str:
    runs = [(is_frame, list(run)) for is_frame, run in groupby(ids, lambda token: token == processor.frame_token_id)]
    texts = [f"[{len(run)} tokens]" if is_frame else processor.tokenizer.decode(run) for is_frame, run in runs]
    if len(texts) > 2 * _FRAMES_SHOWN + 3:
        texts[2 * _FRAMES_SHOWN : -3] = [" ... "]
    return "".join(texts)


def _weights(job: Job) -> Iterator[str]:
    learning: Counter[str] = Counter()
    total = 0
    for name, weight in job.tuned.named_parameters():
        total += 0 if ".original_module." in name else weight.numel()  # PEFT keeps a frozen twin of what it trains.
        if weight.requires_grad:
            learning["lora" if ".lora_" in name else part_of(name)] += weight.numel()
    yield f"Trainable parameters: {learning.total():,} of {total:,}"
    yield from (f"  {part}: {count:,}" for part, count in learning.items())


def _steps(job: Job) -> Iterator[str]:
    train, items = job.recipe.train, len(job.dataset)
    passes, steps = train.accumulation(), train.total_steps(items)
    samples = train.global_batch * _total(job) / items
    processes = train.global_batch // (train.device_batch * passes)
    yield f"Global batch: {train.global_batch:,} items, {samples:,.1f} samples on average"
    yield f"  processes: {processes}; items a pass on each: {train.device_batch}; passes a step: {passes}"
    yield f"Steps: {steps:,} ({steps * train.global_batch / items:,.2f} epochs)"
    if (grpo := job.recipe.grpo) is not None:
        rewards = " + ".join(f"{grpo.rewards[name]:g} x {name}" for name in job.rewards)
        yield f"GRPO: {grpo.generations} completions an item, each of at most {grpo.max_new_tokens:,} tokens"
        yield f"  reward: {rewards}; beta: {grpo.beta:g}"
    engine = "PyTorch"
    if train.deepspeed is not None:
        zero = read_deepspeed(train.deepspeed).get("zero_optimization", {})
        engine = f"DeepSpeed ZeRO-{zero.get('stage', 0)}"
    yield f"Engine: {engine}, {str(train.dtype).removeprefix('torch.')}, on {'the CPU' if train.on_cpu else 'GPUs'}"
