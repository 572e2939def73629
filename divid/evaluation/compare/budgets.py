"""A method's FLOPs in the language model up to a first token, and the budget that gives a rival as many as Divid."""

import copy
import warnings
from bisect import bisect_left
from functools import cache
from typing import Any, NamedTuple

import torch

from divid.bench.models import build
from divid.bench.setting import Setting
from divid.inference.model import VideoModel
from divid.model.config import DividConfig
from divid.model.counting import count_flops
from divid.model.registry import method_class
from divid.model.running import evaluating
from divid.video.types import Clip


class Workload(NamedTuple):
    """What the FLOPs are counted on."""

    clip: Clip
    question: str

    def flops(self, loaded: VideoModel) -> int:
        """From a run on made-up features, since the count depends on no value."""
        model, tower = loaded.model, loaded.model.tower
        pictures = model.method.frames_read() * tower.geometry.pictures
        inputs = loaded.processor(self.question, self.clip, num_frames=pictures)
        shape = len(inputs.pop("pixel_values")), tower.grid**2, tower.width
        features = torch.randn(shape, device=model.device, dtype=model.dtype)
        with evaluating(model, torch.no_grad):
            return count_flops(model, **inputs, tower_features=features, use_cache=True, logits_to_keep=1).total

    def rivals_flops(self, source: VideoModel, settings: dict[str, Any]) -> int:
        """The same on the meta device, where it costs no arithmetic. A tower's savings do not reach the count."""
        config = DividConfig(**source.model.config.to_dict() | settings | {"shortlist": 0, "change_threshold": 0})
        model = build(config, Setting(device=torch.device("meta"), dtype=torch.float32))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*back end")
            return self.flops(VideoModel(model, copy.copy(source.processor).match(config)))

    def fit(self, source: VideoModel, settings: dict[str, Any], target: int) -> tuple[float, int]:
        """The budget, in whole frames or rows, whose FLOPs come nearest to `target`; and those."""
        full, rival = source.model.method, method_class(settings["framework"])
        steps = full.frames_read() if rival.chooses_frames else full.tokens_per_frame()
        flops = cache(lambda kept: self.rivals_flops(source, settings | {"budget": kept / steps}))
        over = 1 + bisect_left(range(1, steps), target, key=flops)
        kept = min(over, max(over - 1, 1), key=lambda kept: abs(flops(kept) - target))
        return kept / steps, flops(kept)
