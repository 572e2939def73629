"""Install the committed tree as users do, in new environments outside the checkout, and use each install.

The wheel is built with whatever nvcc is here, the sdist with nvcc hidden, and the git URL with DIVID_BUILD_CUDA=0.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = """
import sys
from pathlib import Path
from divid.data import Sample, write_samples
from divid.video.write import write_video
from tests import tiny

folder = Path(sys.argv[1])
tiny.save(folder / "model")
write_video(folder / "clip.mp4", tiny.clip(frames=20).frames, 2)
write_samples(folder / "train.jsonl", [Sample(id="a", video="clip.mp4", query="noise", spans=[(1, 4)])])
"""


def run(*command: object, cwd: Path, check: bool = True, **environment: str) -> subprocess.CompletedProcess[str]:
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    if check and done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done


def new_environment(folder: Path, torch: str) -> Path:
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    run(folder / "bin/pip", "install", torch, cwd=folder)
    return folder / "bin"


def use(programs: Path, requirement: str, work: Path, **environment: str) -> None:
    """Ask with the base install, then train from a shipped recipe with the extra."""
    divid, output = programs / "divid", programs.parent / "trained"
    run(programs / "pip", "install", requirement, cwd=work, **environment)
    report = json.loads(run(divid, "doctor", "--json", cwd=work).stdout)
    assert report["backend"] != "torch" and not (environment and report["build"]["cuda"]), report
    run(divid, "ask", "clip.mp4", "Who?", "--model", "model", "--max-new-tokens", 3, "--no-cache", cwd=work)

    train = [divid, "train", "lora", "model.name=model", "model.num_frames=4", "model.num_keyframes=2"]
    train += ["data.train=train.jsonl", "data.cache=false", "train.steps=2", f"output={output}"]
    refusal = run(*train, cwd=work, check=False)
    assert refusal.returncode == 2 and 'pip install ".[train]"' in refusal.stderr, refusal.stderr
    extra = "from importlib.metadata import requires; print(*(r for r in requires('divid') if 'train' in r), sep='\\n')"
    needed = [line.partition(";")[0] for line in run(programs / "python", "-c", extra, cwd=work).stdout.splitlines()]
    run(programs / "pip", "install", *(line for line in needed if not line.startswith("divid")), cwd=work)
    run(*train, cwd=work)
    run(divid, "ground", "clip.mp4", "noise", "--model", output, "--no-cache", cwd=work)
    print(f"{requirement}: asks and trains; CUDA {'built' if report['build']['cuda'] else 'not built'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="torch", help="the torch requirement of each environment")
    parser.add_argument("--other-torch", help="another release, under which the same wheel runs the operators' tests")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work, clone = Path(scratch), Path(scratch, "clone")
        run("git", "clone", ROOT, clone, cwd=work)
        run(sys.executable, "-c", FIXTURES, work, cwd=ROOT)
        start = time.monotonic()
        run(sys.executable, "-m", "build", "--outdir", work, clone, cwd=work)  # The wheel is made from the sdist.
        print(f"the sdist and the wheel took {time.monotonic() - start:.0f} s to build", flush=True)
        wheel, sdist = (next(work.glob(pattern)).as_uri() for pattern in ("*.whl", "*.tar.gz"))

        sources = {wheel: {}, sdist: {"CUDA_HOME": scratch}, f"git+{clone.as_uri()}": {"DIVID_BUILD_CUDA": "0"}}
        for requirement, environment in sources.items():
            use(new_environment(work / "environment", options.torch), requirement, work, **environment)
            shutil.rmtree(work / "environment")

        shutil.rmtree(clone / "divid")  # So that the tests can only find the installed package.
        for torch in (options.torch, options.other_torch) if options.other_torch else ():
            programs = new_environment(work / "environment", torch)
            run(programs / "pip", "install", "--no-deps", wheel, cwd=work)
            run(programs / "pip", "install", "pytest", "numpy", "ninja", "pybind11", "setuptools>=77", cwd=work)
            tests = run(programs / "pytest", "-q", "tests/ops", cwd=clone)
            print(f"the wheel under {torch}: {tests.stdout.splitlines()[-1]}", flush=True)
            shutil.rmtree(work / "environment")


if __name__ == "__main__":
    main()
