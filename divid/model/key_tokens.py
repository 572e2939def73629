"""Plans which tokens the spatial branch attends to, and at which positions, whichever frames a layer chooses."""

from collections import abc
from typing import NamedTuple

import numpy as np

from divid.model.geometry import Indices
from divid.model.kv_cache import Prefix


class JointPrompt(NamedTuple):
    """One turn's shortlist as a prompt of its own, lead and all, whose K and V are that turn's keys."""

    frames: list[int]
    frame_places: Indices  # [frames, tokens]: where each frame's tokens lie in it
    positions: Indices  # counted back from the first token after it, so all are negative


class KeyTokens:
    """The tokens of the keyframes that a pass chooses, and their positions.

    Keyframes stand in time order and end just before the first turn's text, whichever they are. Their positions may be
    negative, or overlap the lead's. Where each keeps a place of its own, `positions` is instead a table of all frames,
    from which every layer takes those that it has chosen.

    Attributes:
        picks: With such a table: each token's keyframe, its place in that, and its place in the table for frame 0.
    """

    def __init__(self, room: int) -> None:
        self._room, self._in_table = room, dict[int, int]()
        self.keyframes = self._tokens = 0
        self.positions, self.picks, self.frame_starts = list[Indices](), list[Indices](), list[Indices]()

    def add(self, prefix: Prefix, count: int) -> range:
        tokens = count * prefix.framing.tokens(self._room)
        if prefix.keyframe_positions is None:
            self.positions.append(np.arange(prefix.length - tokens, prefix.length))
        elif count:
            if prefix.index not in self._in_table:
                self._in_table[prefix.index] = sum(map(len, self.positions)) - prefix.frames.start * self._room
                self.positions.append(prefix.keyframe_positions.reshape(-1, 3))
            keyframe, patch = np.divmod(np.arange(tokens), tokens // count)
            self.picks.append(np.stack([self.keyframes + keyframe, patch, self._in_table[prefix.index] + patch], 1))
        self.keyframes, self._tokens = self.keyframes + count, self._tokens + tokens
        return range(self._tokens - tokens, self._tokens)


class JointKeyTokens(KeyTokens):
    """The same where a turn's keys are the tokens of its `JointPrompt`, which ends just before the first turn's text.

    `positions` covers those prompts whole, one after the other. A layer that chooses fewer frames than the shortlist
    has keeps all text, and drops the other frames' tokens.

    Attributes:
        picks: In that case: each key's keyframe, its offset from that frame's start, and its turn's part of
            `frame_starts`. A token of text has the keyframe -1 and its own place as the offset.
        frame_starts: For each turn and each of the batch's frames, the place of the frame's first token.
    """

    def __init__(self, prompts: abc.Sequence[JointPrompt], frames: int) -> None:
        super().__init__(0)
        self._prompts, self._frames = iter(prompts), frames
        self._all_picks, self._drops = list[Indices](), False

    def add(self, prefix: Prefix, count: int) -> range:
        prompt, start = next(self._prompts), sum(map(len, self.positions))
        text = start + np.setdiff1d(np.arange(len(prompt.positions)), prompt.frame_places)
        keyframe, offset = np.divmod(np.arange(count * prompt.frame_places.shape[1]), prompt.frame_places.shape[1])
        columns = np.r_[np.full(len(text), -1), self.keyframes + keyframe], np.r_[text, offset]
        self._all_picks.append(np.stack([*columns, np.full(len(columns[0]), self._frames * len(self.positions))], 1))
        self.positions.append(prefix.text_start + prompt.positions)
        self.frame_starts.append(np.zeros(self._frames, np.int64))
        self.frame_starts[-1][prompt.frames] = start + prompt.frame_places[:, 0]
        self._drops |= count < len(prompt.frames)
        self.picks = self._all_picks if self._drops else []
        self.keyframes, self._tokens = self.keyframes + count, self._tokens + len(columns[0])
        return range(self._tokens - len(columns[0]), self._tokens)
