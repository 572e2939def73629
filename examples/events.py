"""A synthetic task that no model gets wholly right, with questions that need time, detail, or both.

One to three of a red, a green and a blue light come on in any order, and often a white one that is never asked about.
Low resolution shows them. Only high resolution shows the marks: a shape in the first half of each light, a texture in
its second half, and one faint logo throughout. All of it is noisy, so each further right frame helps.
"""

from pathlib import Path

import numpy as np
from synthetic import GRID, PATCH, write_model

from divid.data import Sample, write_samples
from divid.video.write import write_video

FRAMES = 24  # one a second
VIDEOS = {"train": 3000, "test": 200}
LIGHTS = {"red": (1, -0.5, -0.5), "green": (-0.5, 1, -0.5), "blue": (-0.5, -0.5, 1), "white": (0.7, 0.7, 0.7)}
ASKED = ("red", "green", "blue")
SHAPES = ("circle", "square", "star", "cross")
TEXTURES = ("dots", "stripes", "waves", "checks")
LOGOS = ("sun", "moon", "tree", "fish")
KINDS = {"time": "mIoU", "detail": "ExactMatch", "both": "ExactMatch"}  # Each kind of question, and its metric.
WORDS = "when is lit which logo shows marks show on red green blue".split()  # noqa: SIM905

# The difficulty, in grey levels. It was chosen with Full and Uniform alone.
LIGHT, LIGHT_NOISE = 38, 8
MARK, LOGO, MARK_NOISE = 42, 9, 17

RECIPE = Path(__file__).with_name("events.yaml")
FOLDER = Path("runs/events")  # as in the recipe

_ACROSS = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, -1, 1]]).repeat(PATCH // 4, 1)
_PATTERNS = np.stack([np.outer(_ACROSS[y], _ACROSS[x]) for y, x in np.ndindex(3, 3)][1:7])  # Two for each kind of mark.
_SHARES = np.array([1, *[-1 / (GRID**2 - 1)] * (GRID**2 - 1)])  # The other patches cancel the first one's marks.


def draw(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, tuple[tuple[int, int], str]], str]:
    """A video's frames, each asked light's span and marks, and the logo."""
    names = [*rng.permutation(ASKED)[: rng.integers(1, len(ASKED) + 1)].tolist(), *["white"] * int(rng.integers(2))]
    lengths = {name: int(rng.integers(3, 7)) for name in rng.permutation(names).tolist()}
    waits = np.sort(rng.integers(0, FRAMES - sum(lengths.values()) + 1, len(lengths)))
    colours, marks = rng.normal(0, LIGHT_NOISE, (FRAMES, 3)), np.zeros((FRAMES, len(_PATTERNS)))

    def show(first: int, last: int, kind: int, strength: float = MARK) -> int:
        value = int(rng.integers(4))
        marks[first:last, 2 * kind + value // 2] = strength * (-1) ** value
        return value

    events, lit = {}, 0
    for name, wait in zip(lengths, waits.tolist(), strict=True):
        start, end = wait + lit, wait + (lit := lit + lengths[name])
        colours[start:end] += LIGHT * np.array(LIGHTS[name])
        middle = (start + end + int(rng.integers(2))) // 2
        events[name] = (start, end), f"{SHAPES[show(start, middle, 0)]} {TEXTURES[show(middle, end, 1)]}"
    events.pop("white", None)
    logo = LOGOS[show(0, FRAMES, 2, LOGO)]

    marks += rng.normal(0, MARK_NOISE, marks.shape)
    grey = 110 + _SHARES[:, None, None] * np.tensordot(marks, _PATTERNS, 1)[:, None]
    patches = grey[..., None] + ((1 + _SHARES)[:, None] * colours[:, None])[:, :, None, None]
    frames = patches.reshape(FRAMES, GRID, GRID, PATCH, PATCH, 3).swapaxes(2, 3).reshape(FRAMES, GRID * PATCH, -1, 3)
    return frames.round().clip(0, 255).astype(np.uint8), events, logo


def write_split(split: str, count: int, seed: int) -> None:
    rng, samples = np.random.default_rng(seed), []
    for index in range(count):
        frames, events, logo = draw(rng)
        video = f"{split}/{index}.mp4"
        write_video(FOLDER / video, frames, fps=1)
        rows = [{"type": "detail", "question": "which logo shows", "answer": logo}]
        for name, (span, marks) in events.items():
            rows.append({"type": "time", "query": f"when is {name} lit", "spans": [span]})
            rows.append({"type": "both", "question": f"which marks show on {name}", "answer": marks})
        samples += [Sample(id=f"{index}-{number}", video=video, **row) for number, row in enumerate(rows)]
    write_samples(FOLDER / f"{split}.jsonl", samples)


def make_task() -> Path:
    """Write the model's shape, the videos and their samples, unless they are there. Returns the file to test on."""
    if not (FOLDER / "test.jsonl").exists():  # It is written last.
        write_model(FOLDER / "model", WORDS, [*SHAPES, *TEXTURES, *LOGOS], FRAMES)
        for seed, (split, count) in enumerate(VIDEOS.items()):
            write_split(split, count, seed)
    return FOLDER / "test.jsonl"
