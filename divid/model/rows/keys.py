"""The rows of the keyframes that one call's turns choose, and their positions."""

from math import prod

import numpy as np

from divid.model.rows.cache import Prefix
from divid.model.rows.frames import Indices


class Keys:
    """A plain model's keyframes stand in time order and end just before the first turn's text, whichever they are.

    Their positions may be negative, or overlap the lead's. On three axes each keeps its own place, so `positions` is
    a table of all frames, from which every layer takes those that it has chosen.

    Attributes:
        keyframes, rows: How many there are so far.
        picks: On three axes, each row's keyframe, its place in that, and the table's row for it if that were frame 0.
    """

    def __init__(self, room: int) -> None:
        self._room, self._in_table = room, dict[int, int]()
        self.keyframes = self.rows = 0
        self.positions: list[Indices] = []
        self.picks: list[Indices] = []

    def add(self, prefix: Prefix, count: int) -> range:
        """Make room for one turn's `count` keyframes, and give their rows."""
        placement, room = prefix.placement, self._room
        rows = count * (room if placement is None else prod(placement.framing.grid))
        if placement is None:
            self.positions.append(np.arange(prefix.length - rows, prefix.length))
        elif count:
            if prefix.index not in self._in_table:
                self._in_table[prefix.index] = sum(map(len, self.positions)) - prefix.frames.start * room
                self.positions.append(placement.of_keyframes(room))
            keyframe, row = np.divmod(np.arange(rows), rows // count)
            self.picks.append(np.stack([self.keyframes + keyframe, row, self._in_table[prefix.index] + row], 1))
        self.keyframes, self.rows = self.keyframes + count, self.rows + rows
        return range(self.rows - rows, self.rows)
