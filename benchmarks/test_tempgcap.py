"""Planning Sub3 at the paper's size, from embeddings that lie in the pipeline's cache.

Each size runs in a process of its own, for its peak memory. It does all that follows the encoders: reading the cache,
the filters, choosing distractors, making the samples and writing them.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from divid.data import write_samples
from divid.tempgcap import sub3
from divid.tempgcap.candidates import Candidate, FilterLog
from divid.tempgcap.models import ModelSpec
from divid.tempgcap.recipe import Sub3
from divid.tempgcap.runner import Runner, Step

PAPER_CLIPS = 318_000
WIDTH = 768  # Of BERT-base and of ViT-base.
TOPICS = 5  # Clips of one topic are too alike, so each threshold rejects about a fifth of the pairs.
MODELS = {role: ModelSpec(role, "stored", (), "", 1, ("stored",)) for role in ("text_encoder", "visual_encoder")}


def make_clips(count):
    """With captions of the paper's mean length, 72 words."""
    common = {"subset": "sub3", "source": "WebVid", "where": "metadata.json:1", "detailed": True}
    return [
        Candidate(
            id=f"sub3/WebVid/{n}",
            video=f"/data/tarsier2_recap/WebVid-10M_part1/videos/{n}.mp4",
            span=(0.0, 5 + n % 375 / 25),
            caption=f"Clip {n}" + " words" * 70,
            content=f"{n:064x}",
            **common,
        )
        for n in range(count)
    ]


def store_embeddings(folder, count):
    """Fill the cache as the two encoders' steps would have."""
    random, clips = np.random.default_rng(0), make_clips(count)
    topics = random.standard_normal((TOPICS, WIDTH), np.float32)

    class Filler(Runner):
        def map(self, step, batches):
            for index, batch in enumerate(batches):
                rows = 1.5 * topics[random.integers(TOPICS, size=len(batch))]
                rows += random.standard_normal(rows.shape, np.float32)
                yield index, list((rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float16))

    with Filler(folder, batch_size=64) as runner:
        embed = Step("embedding_clips", None, {"frames": Sub3().frames}, MODELS["visual_encoder"])
        runner.run(embed, clips, [clip.window.identity for clip in clips])
        runner.run(Step("embedding_captions", None, {}, MODELS["text_encoder"]), [clip.caption for clip in clips])


def plan(folder, count):
    clips, start = make_clips(count), time.process_time()
    with Runner(folder) as runner:
        stitches = sub3.synthesise(clips, Sub3(), 0, MODELS, runner, FilterLog())
    written = write_samples(folder / "sub3.jsonl", [sub3.as_list(stitch) for stitch in stitches])
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return {"samples": written, "CPU (s)": time.process_time() - start, "peak memory (GB)": peak_gb}


def in_own_process(job, folder, count):
    start = time.perf_counter()
    output = subprocess.run([sys.executable, __file__, job, folder, str(count)], check=True, stdout=subprocess.PIPE)
    return (json.loads(output.stdout) or {}) | {"wall (s)": time.perf_counter() - start}


@pytest.mark.benchmark(group="tempgcap")
def test_planning_sub3_is_linear_and_fits_in_five_minutes_and_four_gigabytes(benchmark, report, tmp_path):
    per_clip = []
    for count in (PAPER_CLIPS // 10, PAPER_CLIPS):
        folder = tmp_path / str(count)
        in_own_process("store", folder, count)
        job = ("plan", folder, count)
        figures = benchmark.pedantic(in_own_process, job) if count == PAPER_CLIPS else in_own_process(*job)
        per_clip.append(1e6 * figures["CPU (s)"] / count)
        report("Planning Sub3", {"clips": count, **figures, "CPU a clip (µs)": per_clip[-1]})
    assert figures["samples"] == PAPER_CLIPS
    assert figures["CPU (s)"] < 300
    assert figures["peak memory (GB)"] < 4
    assert per_clip[1] < 1.5 * per_clip[0]


if __name__ == "__main__":
    print(json.dumps({"store": store_embeddings, "plan": plan}[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))))
