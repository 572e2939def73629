"""Train the paper's ablations on the synthetic task of events.py, with three seeds, and write one table.

For each seed a plain VLM (Full) learns the task from nothing. It stands for the pretrained model that real runs begin
with: every variant, Full too, goes on from it for the same steps. Each run takes one core. Start this again after a
stop, and it goes on with the runs that are missing.
"""

import json
import multiprocessing
import os
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from events import KINDS, RECIPE, make_task

OUTPUT = Path("runs/ablations")
SEEDS = (0, 1, 2)
BASE = ["model.random_weights=true", "model.framework=full", "train.steps=1600"]
BASE += ["model.text_config.num_hidden_layers=4"]  # So that fusing every four layers means something.
VARIANTS = {  # name: the paper's table, and the one setting that differs from Divid
    "Divid": ("", None),
    "Full": ("5", "framework=full"),
    "Slow-Fast": ("5", "framework=slow_fast"),
    "Uniform": ("6", "selection=uniform"),
    "Weighted": ("6", "selection=weighted"),
    "Segment": ("6", "selection=segment"),
    "Importance": ("6", "selection=importance"),
    "Debiased": ("", "selection=debiased"),
    "Add": ("7", "router=add"),
    "Learned scalar": ("7", "router=scalar"),
    "A LoRA a branch": ("9", "branch_lora=8"),
    "At the output": ("12", "fusion=output"),
    "Every 4 layers": ("12", "fusion_every=4"),
    "Every 2 layers": ("12", "fusion_every=2"),
    "By head": ("12", "fusion=head"),
    "After the FFN": ("12", "fusion=ffn"),
}


def base_folder(seed: int) -> Path:
    return OUTPUT / "models" / f"base,seed={seed}"


def result_file(name: str, seed: int) -> Path:
    return OUTPUT / f"{VARIANTS[name][1] or 'divid'},seed={seed}.json"


def pretrain(seed: int) -> None:
    """A run that has finished is not repeated."""
    from divid.training import train

    train(RECIPE, [*BASE, f"output={base_folder(seed)}", f"train.seed={seed}"])


def run(name: str, seed: int, samples: Path) -> None:
    """Train and test one variant, in a worker that has PyTorch loaded already."""
    from divid.data import to_messages
    from divid.evaluation import evaluate, load_benchmark
    from divid.model.counting import count_flops
    from divid.model.loading import load_pretrained
    from divid.storage.files import write_text
    from divid.training import train

    folder, setting = OUTPUT / "models" / result_file(name, seed).stem, VARIANTS[name][1]
    shutil.rmtree(folder, ignore_errors=True)  # What a stop left, so that the time is that of a whole run.
    start = time.process_time()
    common = [f"model.name={base_folder(seed)}", f"output={folder}", f"train.seed={seed}"]
    train(RECIPE, [*common, *([f"model.{setting}"] if setting else [])])
    seconds = time.process_time() - start

    test = load_benchmark(samples)
    report = evaluate(test, folder / "test", folder, max_new_tokens=4, failures=0, plots=setting is None)
    scores = {kind: report.by_type[kind][metric] for kind, metric in KINDS.items()}

    (model, processor), sample = load_pretrained(folder), test.samples[-1]
    inputs = processor(to_messages(sample, processor.prompts)[0]["content"], sample.source)
    costs = {"flops": count_flops(model, **inputs, logits_to_keep=1).total, "seconds": seconds}
    write_text(result_file(name, seed), json.dumps(scores | {"mean": statistics.fmean(scores.values())} | costs))


def quiet_worker() -> None:
    log = os.open(OUTPUT / "training.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    import divid.training.job  # noqa: F401 (so that no run's time holds the imports)


def results(name: str, key: str) -> list[float]:
    return [json.loads(result_file(name, seed).read_text())[key] for seed in SEEDS]


def spread(values: list[float], sign: str = "") -> str:
    return f"{statistics.fmean(values):{sign}.1f} ± {statistics.stdev(values):.1f}"


def table() -> str:
    """A seed's variants share their base, so their differences vary less than their scores."""
    lines = [
        "| Table | Variant | Time | Detail | Both | Mean | Less Divid's | MFLOP to a first token | Training (CPU s) |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for name, (source, setting) in VARIANTS.items():
        cells = [source, name, *(spread(results(name, key)) for key in (*KINDS, "mean"))]
        gains = [own - ours for own, ours in zip(results(name, "mean"), results("Divid", "mean"), strict=True)]
        cells += [spread(gains, "+") if setting else "", f"{results(name, 'flops')[0] / 1e6:.1f}"]
        lines.append(f"| {' | '.join(cells)} | {statistics.median(results(name, 'seconds')):.0f} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    samples = make_task()
    OUTPUT.mkdir(parents=True, exist_ok=True)
    os.environ |= {"DIVID_BACKEND": "cpu", "OMP_NUM_THREADS": "1"}
    missing = [(name, seed) for seed in SEEDS for name in VARIANTS if not result_file(name, seed).exists()]
    workers = min(len(os.sched_getaffinity(0)), 8)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), quiet_worker) as pool:
        try:
            bases, jobs = {seed: pool.submit(pretrain, seed) for seed in SEEDS}, {}
            for name, seed in missing:
                bases[seed].result()
                jobs[pool.submit(run, name, seed, samples)] = name, seed
            for done, job in enumerate(as_completed(jobs), start=1):
                job.result()
                print("{}/{}: {}, seed {}".format(done, len(jobs), *jobs[job]), file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    (OUTPUT / "table.md").write_text(table(), encoding="utf-8")
    print(f"{table()}\nMean and standard deviation over {len(SEEDS)} seeds, in percent.")
    print(f"The router's words and the keyframes are drawn in {OUTPUT}/models/divid,seed=*/test/plots.")


if __name__ == "__main__":
    main()
