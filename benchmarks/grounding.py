"""Grounding by frame scores, with a converted VLM's savings and without them: mIoU, and the CPU time of the whole run.

OMP_NUM_THREADS=1 python -m benchmarks.grounding SAMPLES.jsonl [--only-default]
"""

import argparse
import json
import tempfile
import time

import divid
from divid.evaluation import evaluate, load_benchmark
from divid.model.migration import NO_SAVINGS

ROWS = {"The default": {}, "With no saving": NO_SAVINGS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples")
    parser.add_argument("--only-default", action="store_true")
    options = parser.parse_args()
    for name, settings in list(ROWS.items())[: 1 if options.only_default else None]:
        loaded = divid.load(device="cpu", **settings)
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()
            report = evaluate(load_benchmark(options.samples), folder, loaded)
            print(json.dumps({"model": name, "CPU (s)": time.process_time() - began, **report.metrics}), flush=True)


if __name__ == "__main__":
    main()
