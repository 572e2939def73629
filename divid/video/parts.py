"""A list of clips that plays as one video."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from divid.storage.files import StrPath
from divid.video.arguments import MAX_PARTS, check_frame_count, checked_rate, checked_window
from divid.video.sampling import within
from divid.video.types import Indices, Pictures, Reel, Size

OVERRUN_S = 0.5  # Annotations round durations, or take them from a sound track that runs on.
ROUNDING_S = 0.0006  # Matroska and FLV round times to milliseconds; the slivers that this leaves are not frames.


class Cut(NamedTuple):
    """One part: a file, and the seconds of it to play."""

    path: StrPath
    start_s: float
    end_s: float  # Infinite for "to the end".
    fps: float | None = None  # Of a folder of frames that does not say.


def checked_parts(parts: Sequence[object]) -> list[Cut]:
    """Check a list of paths and {"path", "start", "end", "fps"} mappings."""
    if not 1 <= len(parts) <= MAX_PARTS:
        raise ValueError(f"a list of parts must have 1 to {MAX_PARTS} of them, got {len(parts)}")
    cuts = []
    for number, part in enumerate(parts):
        fields = part if isinstance(part, Mapping) else {"path": part}
        if unknown := [key for key in fields if key not in ("path", "start", "end", "fps")]:
            raise ValueError(f"part {number}: unknown key {unknown[0]!r}; the keys are path, start, end and fps")
        path = fields.get("path")
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f'part {number}: must be a path or {{"path", "start", "end"}}, got {type(path).__name__}')
        where = f"{path} (part {number}): "
        fps = None if fields.get("fps") is None else checked_rate(f"{where}fps", fields["fps"])
        cuts.append(Cut(path, *checked_window(fields.get("start"), fields.get("end"), where), fps))
    return cuts


class Joined:
    """Parts played one after the other. Each lasts exactly `end - start`, and has a frame at its very start."""

    presampled = False

    def __init__(self, cuts: Sequence[Cut], open_part: Callable[[Cut], Reel]) -> None:
        self._parts: list[tuple[Reel, slice, slice]] = []  # A reel, its frames that play, and their numbers here.
        self.duration = 0.0
        times, count, self._untimed = [], 0, []
        for cut in cuts:
            reel = open_part(cut)
            end_s = _end_of(cut, reel)
            if reel.presampled and len(reel.times) == 1 and math.isinf(cut.end_s):
                self._untimed.append(reel.name)
            played = within(reel.times, cut.start_s, end_s, ROUNDING_S)
            starts = reel.times[played] - cut.start_s
            starts[0] = 0  # Or the previous part's last frame would linger in this part's span.
            times.append(self.duration + starts)
            self._parts.append((reel, played, slice(count, count + len(starts))))
            self.duration += end_s - cut.start_s
            count += len(starts)
            check_frame_count("the list of parts", count)
        first = self._parts[0][0]
        self.name = first.name if len(cuts) == 1 else f"{first.name} and {len(cuts) - 1} more"
        self.size = first.size
        self.times = np.concatenate(times)
        self.told: list[str] = []
        self.lost = np.zeros(count, bool)

    @property
    def notes(self) -> list[str]:
        """Those of the parts, and one for frames that came as a list with no times."""
        notes = [note for reel, _, _ in self._parts for note in reel.notes]
        if len(self._untimed) > 1:
            notes.append(
                f"{self._untimed[0]} and {len(self._untimed) - 1} more: the images have no times, so each is taken to"
                ' last one second; pass times=, or give each an "end"'
            )
        return notes

    def pictures(self, frames: Indices, size: Size) -> Pictures:
        """Read each frame from its own part."""
        for reel, played, here in self._parts:
            shift = played.start - here.start
            if len(own := frames[(here.start <= frames) & (frames < here.stop)]):
                with closing(reel.pictures(own + shift, size)) as pictures:
                    for frame, picture in pictures:
                        yield frame - shift, picture
                self.lost[here] = reel.lost[played]


def _end_of(cut: Cut, reel: Reel) -> float:
    if math.isinf(cut.end_s) or len(reel.times) > 1:  # An image stays for as long as it is told to.
        if cut.start_s >= reel.duration:
            raise ValueError(f"{reel.name}: a part starts at {cut.start_s:g} s, but it ends at {reel.duration:g} s")
        if math.isinf(cut.end_s):
            return reel.duration
        if cut.end_s > reel.duration + OVERRUN_S:
            raise ValueError(
                f"{reel.name}: a part ends at {cut.end_s:g} s, but the video ends at {reel.duration:g} s;"
                " leave out end to play all of it"
            )
    return cut.end_s
