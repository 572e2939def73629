"""Why an answer came out as it did: the frames, their scores, each layer's keyframes and each word's gate."""

import textwrap
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.cells import cell_len

from divid.plots.figure import FAINT, PREDICTED, SPATIAL, TEMPORAL, TRUE, figure
from divid.storage.files import StrPath

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from divid.inference.answer import Answer
    from divid.inference.video import Video

Spans = Sequence[Sequence[float]]

_STRIP_FRAMES = 12
_COLUMNS = 120
_MOST_WORDS = 48
_MOST_ANSWERS = 32
_GATE_MARGIN = 0.01


def plot_evidence(
    video: "Video", answers: "Answer | Sequence[Answer]", path: StrPath, *, true_spans: Sequence[Spans] | None = None
) -> None:
    """Draw one panel an answer, as PNG or SVG. `true_spans`, if given, holds one list of spans an answer."""
    shown = list(answers) if isinstance(answers, Sequence) else [answers]
    draw_evidence([video.thumbnails_of(answer) for answer in shown], video.window, shown, path, true_spans)


def draw_evidence(
    thumbnails: Sequence[np.ndarray],
    window: tuple[float, float],
    answers: "Sequence[Answer]",
    path: StrPath,
    true_spans: Sequence[Spans] | None = None,
) -> None:
    """The same from small frames, one for each of each answer's times."""
    if not 1 <= len(answers) <= _MOST_ANSWERS:
        raise ValueError(f"{path}: a plot holds 1 to {_MOST_ANSWERS} answers, not {len(answers)}")
    with figure(path, 10, 5.4 * len(answers)) as whole:
        panels = whole.subfigures(len(answers), squeeze=False)[:, 0]
        truths = true_spans or [()] * len(answers)
        for panel, answer, pictures, true in zip(panels, answers, thumbnails, truths, strict=True):
            heights = (1, 2, 0.4) if answer.source == "scores" else (1, 0.9, 1.5, 0.8)
            strip, scores, keyframes, *gates = panel.subplots(len(heights), height_ratios=heights)
            edges = [window[0], *(max(window[0], (a + b) / 2) for a, b in pairwise(answer.times)), window[1]]
            strip.set_title(f"{_lines(answer.question, 1)}\n{_lines(answer.text, 2)}", loc="left", fontsize=10)
            _filmstrip(strip, pictures, answer.times, window)
            _scores(scores, answer, edges)
            _keyframes(keyframes, answer, edges)
            for axes in gates:
                _gates(axes, answer)
            for axes in (strip, scores, keyframes):
                axes.set_xlim(*window)
                for spans, colour, name in ((true, TRUE, "true"), (answer.spans, PREDICTED, "predicted")):
                    for index, (start, end) in enumerate(spans):
                        style = {"fill": False, "edgecolor": colour, "linewidth": 2.5, "clip_on": False, "zorder": 3}
                        low, high = np.clip((start, end), *window)
                        axes.axvspan(low, high, label=None if index else name, **style)
            if true or answer.spans:
                scores.legend(loc="best", fontsize=8)


def _lines(text: str, most: int) -> str:
    """Its first lines. A Chinese letter is twice as wide as a Latin one, and needs no space to break at."""
    lines = textwrap.wrap(" ".join(text.split()), max(_COLUMNS * len(text) // max(cell_len(text), 1), 1))
    return "\n".join(lines[:most]) + " ..." * (len(lines) > most)


def _filmstrip(axes: "Axes", thumbnails: np.ndarray, times: Sequence[float], window: tuple[float, float]) -> None:
    for start, end in pairwise(np.linspace(*window, min(_STRIP_FRAMES, len(thumbnails)) + 1)):
        nearest = np.abs(np.asarray(times) - (start + end) / 2).argmin()
        axes.imshow(thumbnails[nearest], extent=(start, end, 0, 1), aspect="auto")
    axes.set(xticks=[], yticks=[])


def _scores(axes: "Axes", answer: "Answer", edges: Sequence[float]) -> None:
    if answer.scores:
        low, high = min(answer.scores), max(answer.scores)
        floor = low - 0.05 * (high - low) if answer.source == "scores" else 0
        axes.stairs(answer.scores, edges, baseline=floor, fill=True, color=TEMPORAL)
    axes.set_ylabel("log-odds" if answer.source == "scores" else "frame score")
    axes.tick_params(labelbottom=False)


def _keyframes(axes: "Axes", answer: "Answer", edges: Sequence[float]) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.ticker import MaxNLocator

    if answer.keyframes:
        chosen = [np.isin(answer.times, layer) for layer in answer.keyframes]
        layers = np.arange(len(chosen) + 1) + 0.5
        axes.pcolormesh(edges, layers, chosen, cmap=ListedColormap([FAINT, TEMPORAL]), vmin=0, vmax=1)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set(ylabel="keyframes by layer", xlabel="seconds")
    if answer.source == "scores":
        axes.set(ylabel="checked", yticks=[])


def _gates(axes: "Axes", answer: "Answer") -> None:
    words = answer.gates[:_MOST_WORDS]
    gates = [gate for _, gate in words]
    axes.plot(gates, "o-", color=SPATIAL, linewidth=1, clip_on=False)
    crowded = sum(cell_len(word) + 2 for word, _ in words) > 90
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if crowded else {}
    axes.set_xticks(range(len(words)), [word[:16] for word, _ in words], **slant)
    span = max(min(gates, default=0) - _GATE_MARGIN, 0), min(max(gates, default=1) + _GATE_MARGIN, 1)
    axes.set(ylabel="spatial gate", xlim=(-0.5, max(len(gates), 1) - 0.5), ylim=span)
    if len(words) < len(answer.gates):
        axes.set_xlabel(f"the first {len(words)} of {len(answer.gates)} words")
