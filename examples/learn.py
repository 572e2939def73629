"""Train a tiny Divid from scratch with `divid train`, and test it on videos that it has not seen.

The same model with only its temporal branch is trained beside it. That one can say when, but not which colour.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from synthetic import CHANCE, RECIPE, TEMPORAL_ALONE, VIDEOS, make_task

OUTPUT = Path("runs/learn")
RUNS = {"divid": [], "temporal": TEMPORAL_ALONE}
NATIVE = {"DIVID_BACKEND": "cpu", "OMP_NUM_THREADS": "1"}  # A named back end never falls back.


def start(name: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "divid", "train", RECIPE, f"output={OUTPUT / name}", *RUNS[name], "--json"]
    log = None if name == "divid" else (OUTPUT / f"{name}.log").open("w")
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=os.environ | NATIVE)


make_task()
shutil.rmtree(OUTPUT, ignore_errors=True)
OUTPUT.mkdir(parents=True)
jobs = [start(name) for name in RUNS]
printed = [job.communicate()[0] for job in jobs]
if any(job.returncode for job in jobs):
    sys.exit(f"training failed; see above, and {OUTPUT / 'temporal.log'}")
divid, temporal = map(json.loads, printed)

checks = [
    (f"Divid, mIoU: {divid['eval_mIoU'] / 100:.3f} (needs 0.8)", divid["eval_mIoU"] >= 80),
    (f"Divid, detail: {divid['eval_ExactMatch']:.1f}% (needs 90%)", divid["eval_ExactMatch"] >= 90),
    (f"Temporal branch alone, mIoU: {temporal['eval_mIoU'] / 100:.3f} (needs 0.8)", temporal["eval_mIoU"] >= 80),
    (
        f"Temporal branch alone, detail: {temporal['eval_ExactMatch']:.1f}% (chance is {CHANCE:.0f}%)",
        abs(temporal["eval_ExactMatch"] - CHANCE) <= 10,
    ),
]
print(f"Answers generated for {VIDEOS['test']} unseen videos:")
for line, passed in checks:
    print(line if passed else f"{line}: FELL SHORT")
sys.exit(not all(passed for _, passed in checks))
