"""A tiny workspace to train in, and real processes that start at once, since their imports are done already."""

import json
import multiprocessing
import os
import socket
import sys

import torch
from safetensors.torch import load_file

from divid.video.write import write_video
from tests import tiny

ROWS = [
    {"id": "ground", "video": "0.mp4", "query": "a door opens", "spans": [[1, 3]]},
    {"id": "caption", "video": "0.mp4", "caption": "A man walks slowly through the door.", "spans": [[2, 5]]},
    {
        "id": "evidence",
        "video": "1.mp4",
        "question": "Who?",
        "options": ["man", "dog"],
        "answer": "B",
        "spans": [[0, 2]],
    },
    {"id": "short", "video": "2.mp4", "question": "How many?", "answer": "2"},
    {"id": "turns", "video": "2.mp4", "messages": tiny.chat(None, "Hi", "Hello", "And then?", "It rains on.")},
    {"id": "image", "video": "still.png", "messages": tiny.chat(None, "What is this?", "Noise.")},
    {"id": "text", "messages": tiny.chat(None, "Say a lot", "A much longer answer than any of the others has.")},
    {"id": "text-2", "messages": tiny.chat(None, "Yes?", "No")},
]

RECIPE = """\
output: {folder}/out
model:
  name: {folder}/model
data:
  train: {folder}/train.jsonl
train:
  steps: 4
  global_batch: 4
  learning_rate: 1e-2
  adam_epsilon: 1e-3  # Large, so that a gradient's scale shows in the weights, and its rounding does not.
  warmup: 0
  device: cpu
  workers: 0
  log_every: 1
  save_every: 0
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_workspace(folder):
    from PIL import Image

    tiny.save(folder / "model")
    for index, frames in enumerate((6, 4, 9)):
        write_video(folder / f"{index}.mp4", tiny.clip(index, frames).frames, fps=1)
    Image.fromarray(tiny.clip(5).frames[0]).save(folder / "still.png")
    write_rows(folder / "train.jsonl", ROWS)
    (folder / "recipe.yaml").write_text(RECIPE.format(folder=folder))
    return folder


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(folder, other, atol=0.0):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=atol)


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(scratch, recipe, overrides, *, ranks=1, before=None, command="train"):
    """Train in `ranks` new processes, each of which calls `before` first. Returns their exit codes and their stderr."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.training.preload"])
    environment = {"DIVID_CACHE": os.environ["DIVID_CACHE"]}
    if ranks > 1:
        environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    logs = [scratch / f"stderr-{rank}" for rank in range(ranks)]
    processes = []
    for rank, path in enumerate(logs):
        own = environment | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})
        processes.append(context.Process(target=_train, args=(own, path, [command, recipe, *overrides], before)))
        processes[-1].start()
    for process in processes:
        process.join(timeout=600)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes, [path.read_text() for path in logs]


def _train(environment, stderr, words, before):
    from divid.cli import main

    os.environ.update(environment)
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if before is not None:
        before()
    sys.argv = ["divid", *map(str, words)]
    main()
