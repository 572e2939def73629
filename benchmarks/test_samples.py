"""What a million training rows add to the start of a run: in the first process, in further ranks, and in workers.

Every case runs in a process of its own, and is compared with the same start on a hundred rows. It needs Linux.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROWS = 1_000_000
A_VIDEO = 5  # Rows. Every video is there, and is looked for.
WORKER_ITEMS = 20_000
WORDS = "a person opens the door and walks slowly into room"


def write_rows(path, count):
    """The four kinds of row that the paper's Stage II has, in turn, with a video's rows far apart."""
    kinds = [
        lambda text: {"query": text, "spans": [[1.5, 4.5]], "duration": 7.0},
        lambda text: {"caption": text, "spans": [[1.5, 4.5]], "duration": 7.0, "detailed": True},
        lambda text: {"question": text, "options": ["a man", "a dog", "a cat"], "answer": "B", "spans": [[1.5, 4.5]]},
        lambda text: {"messages": [{"role": "user", "content": "What?"}, {"role": "assistant", "content": text}]},
    ]
    with path.open("w") as file:
        for index in range(count):
            row = {"version": 1, "id": f"{index * 2654435761 % 2**32:010}"}  # Ids come in no order.
            row |= {"video": f"videos/v_{index % (count // A_VIDEO):011}.mp4"}
            file.write(json.dumps(row | kinds[index % len(kinds)](f"{WORDS} {index}")) + "\n")


def own_mb():
    """The memory that this process shares with no other: neither a mapped file's, nor its parent's."""
    fields = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
    return int(fields["Private_Dirty"].split()[0]) / 1000


def start(folder, rows):
    """All that a rank does before its first step, but for the trainer, whose cost does not depend on the rows."""
    from divid.training.batches import Batches
    from divid.training.job import Job

    job = Job(folder / "recipe.yaml", [f"data.train={folder / rows}"])
    batches = iter(Batches(items=len(job.dataset), size=1, passes=WORKER_ITEMS, seed=0))
    next(batches)
    figures = {"cpu_s": time.process_time(), "own_mb": own_mb()}
    figures["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    reader, writer = os.pipe()
    if os.fork() == 0:  # As a loader's worker is made.
        for [index] in batches:
            job.mixture[index]
        os.write(writer, str(own_mb()).encode())
        os._exit(0)
    return figures | {"worker_mb": float(os.read(reader, 64))}


def in_own_process(folder, rows, **variables):
    environment = os.environ | {"DIVID_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, __file__, folder, rows]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="needs Linux's account of shared memory")
def test_a_million_rows_start_in_30_seconds_and_500_megabytes_and_are_not_copied(benchmark, report, tmp_path):
    from tests import tiny

    tiny.save(tmp_path / "model")
    recipe = {"output": "unused", "model": {"name": str(tmp_path / "model")}, "train": {"device": "cpu"}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"data": {"samples_per_video": 1}}))
    (tmp_path / "videos").mkdir()
    for index in range(ROWS // A_VIDEO):
        (tmp_path / f"videos/v_{index:011}.mp4").touch()
    write_rows(tmp_path / "few.jsonl", 100)
    write_rows(tmp_path / "many.jsonl", ROWS)

    few = in_own_process(tmp_path, "few.jsonl")
    first = benchmark.pedantic(in_own_process, (tmp_path, "many.jsonl"))
    further = in_own_process(tmp_path, "many.jsonl", RANK="1", WORLD_SIZE="8")
    first, further = ({name: case[name] - few[name] for name in few} for case in (first, further))
    for name, case in [("100 rows, in all", few), ("1,000,000 add, first rank", first), ("each further of 8", further)]:
        row = {"": name, "CPU (s)": case["cpu_s"], "peak (MB)": case["peak_mb"], "not shared (MB)": case["own_mb"]}
        report("Starting a run", row | {"a worker's own (MB)": case["worker_mb"]})
    assert first["cpu_s"] < 30
    assert first["peak_mb"] < 500
    file_mb = (tmp_path / "many.jsonl").stat().st_size / 1e6
    assert max(further["own_mb"], further["worker_mb"]) < file_mb / 10


if __name__ == "__main__":
    print(json.dumps(start(Path(sys.argv[1]), sys.argv[2])))
