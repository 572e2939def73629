"""Sub3: captioned clips, each stitched with distractors into a video of its own."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from divid.data.samples import Part, Sample
from divid.data.values import words_of
from divid.storage.disk_cache import digest
from divid.tempgcap.candidates import Candidate, FilterLog, Measure, Window, seeded
from divid.tempgcap.models import ModelSpec
from divid.tempgcap.plan import plan_stitches
from divid.tempgcap.recipe import Sub3
from divid.tempgcap.runner import Runner, Step
from divid.tempgcap.videos import drop_damaged, drop_duplicates, unless_damaged
from divid.video.read import read_frames
from divid.video.types import Size, Source
from divid.video.write import save_video

if TYPE_CHECKING:
    from divid.hub.encoders import ImageEncoder, TextEncoder

Stitch = tuple[Candidate, list[Candidate]]  # A target, and the clips of its video in playing order.


def synthesise(
    candidates: Sequence[Candidate],
    settings: Sub3,
    seed: int,
    models: dict[str, ModelSpec],
    runner: Runner,
    log: FilterLog,
) -> list[Stitch]:
    """Embed the clips, and give each its distractors."""
    clips = drop_repeated_captions(drop_duplicates(candidates, log), settings.max_same_caption, log)
    windows = [clip.window for clip in clips]
    embed = Step("embedding_clips", _embed_clips, {"frames": settings.frames}, models["visual_encoder"])
    clips, visual = drop_damaged(clips, runner.run(embed, windows, [window.identity for window in windows]), log)
    text = runner.run(
        Step("embedding_captions", _embed_captions, {}, models["text_encoder"]), [c.caption for c in clips]
    )

    pools: dict[str, list[int]] = defaultdict(list)
    for index, clip in enumerate(clips):
        pools["" if settings.mix_sources else clip.source].append(index)
    videos: dict[str, list[Candidate]] = {}
    reasons, met = {}, [np.empty((0, 2))]
    for name, members in pools.items():
        pool = [clips[index] for index in members]
        rows = [np.stack([embeddings[index] for index in members]) for embeddings in (text, visual)]
        captions, contents = [_words(clip.caption) for clip in pool], [clip.content for clip in pool]
        plan = plan_stitches(rows[0], rows[1], captions, contents, settings, seeded(seed, "sub3", name))
        met.append(plan.similarities)
        for target, order in zip(pool, plan.orders, strict=True):
            if isinstance(order, str):
                reasons[target.id] = order
            else:
                videos[target.id] = [pool[index] for index in order]
    for key, values in zip(["max_text_similarity", "max_visual_similarity"], np.concatenate(met).T, strict=True):
        log.measures.append(Measure(f"sub3.{key}", "random pairs of clips", getattr(settings, key), values))
    return [(each, videos[each.id]) for each in log.sieve("no_distractors", clips, lambda each: reasons.get(each.id))]


def drop_repeated_captions(clips: Sequence[Candidate], limit: int, log: FilterLog) -> list[Candidate]:
    """Keep the first `limit` clips of each caption, whatever its case and punctuation."""
    seen: Counter[str] = Counter()

    def why(clip: Candidate) -> str | None:
        seen[words := _words(clip.caption)] += 1
        return f"its caption comes for time number {seen[words]}, over {limit}" if seen[words] > limit else None

    return log.sieve("repeated_caption", clips, why)


def as_list(stitch: Stitch) -> Sample:
    """The sample whose video is the list of its clips."""
    target, clips = stitch
    parts = tuple(Part(path=path, start=start, end=end) for path, start, end, _ in (clip.window for clip in clips))
    # Summed as the reader sums them and never rounded, so that the span begins exactly at the target's first frame.
    edges = list(accumulate((clip.window.end - clip.window.start for clip in clips), initial=0.0))
    ids = [clip.id for clip in clips]
    at = ids.index(target.id)
    stitched = replace(
        target, span=(edges[at], edges[at + 1]), duration=edges[-1], notes={"clips": ids, "cuts": edges[1:-1]}
    )
    return stitched.to_sample().model_copy(update={"video": parts})


def as_samples(
    stitches: Sequence[Stitch], settings: Sub3, folder: Path, runner: Runner, log: FilterLog
) -> list[Sample]:
    """With `write_videos` they get real files, named by their content. One that exists is not written again."""
    if not settings.write_videos:
        return list(map(as_list, stitches))
    names = [digest([clip.window.identity for clip in clips], settings.video_size) for _, clips in stitches]
    paths = [folder.absolute() / name[:2] / f"{name[2:24]}.mp4" for name in names]
    missing = [index for index, path in enumerate(paths) if not path.exists()]
    jobs = [[(as_list(stitches[index]).source, paths[index])] for index in missing]
    done = runner.map(Step("writing_videos", _write, {"size": settings.video_size}), jobs)
    faults = {stitches[missing[number]][0].id: fault for number, (fault,) in done if fault}
    log.sieve("corrupt_video", [target for target, _ in stitches], lambda target: faults.get(target.id))
    files = (as_list(each).model_copy(update={"video": str(path)}) for each, path in zip(stitches, paths, strict=True))
    return [sample for sample in files if sample.id not in faults]


def _words(caption: str) -> str:
    return " ".join(words_of(unicodedata.normalize("NFKC", caption).casefold()))


def _embed_captions(encoder: "TextEncoder", captions: Sequence[str]) -> list[np.ndarray]:
    return list(encoder.embed(captions).astype(np.float16))


def _embed_clips(encoder: "ImageEncoder", windows: Sequence[Window], *, frames: int) -> list[np.ndarray | str]:
    """The mean of each clip's frames."""
    clips = [unless_damaged(read_frames, w.path, frames, size=encoder.size, start=w.start, end=w.end) for w in windows]
    sound = [clip.frames for clip in clips if not isinstance(clip, str)]
    rows = np.split(encoder.embed(np.concatenate(sound)), np.cumsum(list(map(len, sound)))[:-1]) if sound else []
    means = ((total / np.linalg.norm(total)).astype(np.float16) for total in (each.sum(0) for each in rows))
    return [clip if isinstance(clip, str) else next(means) for clip in clips]


def _write(jobs: Sequence[tuple[Source, Path]], *, size: Size | None) -> list[str | None]:
    return [unless_damaged(partial(save_video, path), source, size=size) for source, path in jobs]
