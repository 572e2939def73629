"""The methods to compare: Divid in each of its settings, and rivals with as many LLM FLOPs or the same latency."""

import copy
import json
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch

from divid.data.values import choose
from divid.inference.model import VideoModel
from divid.inference.settings import MODEL_SETTINGS, typed_setting
from divid.model.config import DividConfig
from divid.model.counting import count_flops
from divid.model.modeling import DividForConditionalGeneration
from divid.model.registry import method_class
from divid.model.running import evaluating
from divid.storage.disk_cache import digest
from divid.storage.versions import located
from divid.video.types import Clip

NAMES = {"full": "Full", "slow_fast": "Slow-Fast", "divid": "Divid", "aks": "AKS", "tome": "ToMe", "aim": "AIM"}
NAMES["fewer_frames"] = "Source on fewer frames"
_SET_HERE = {"framework": "--method", "budget": "Divid's FLOPs", "num_frames": "--frames"}
_OF_AIM = "prune_layers"

Settings = dict[str, Any]
Varied = Mapping[str, Sequence[Any]]
FramesWithin = Callable[[Settings, VideoModel, VideoModel, Callable[[int], VideoModel] | None], list[int]]


class Workload(NamedTuple):
    """What the FLOPs are counted on, and the latency is measured on."""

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
        with torch.device("meta"):
            model = DividForConditionalGeneration._from_config(config, dtype=torch.float32).eval()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*back end")
            return self.flops(VideoModel(model, copy.copy(source.processor).match(config)))

    def fit(self, source: VideoModel, settings: dict[str, Any], target: int) -> tuple[float, int]:
        """The budget, in whole frames or tokens, whose FLOPs come nearest to `target`; and those."""
        full, rival = source.model.method, method_class(settings["framework"])
        steps = full.frames_read() if rival.chooses_frames else full.tokens_per_frame()
        flops = cache(lambda kept: self.rivals_flops(source, settings | {"budget": kept / steps}))
        over = 1 + bisect_left(range(1, steps), target, key=flops)
        kept = min(over, max(over - 1, 1), key=lambda kept: abs(flops(kept) - target))
        return kept / steps, flops(kept)


@dataclass(frozen=True, kw_only=True)
class Contender:
    """A method under some settings: one row of the comparison."""

    name: str
    settings: Settings  # for `divid.load`
    flops: int
    loaded: VideoModel

    @property
    def key(self) -> str:
        return digest(self.settings)


def read_varied(given: Mapping[str, str]) -> Varied:
    """Each setting's values, from text with commas between them."""
    varied = {}
    for name, text in given.items():
        if choose(name, MODEL_SETTINGS, "model setting") in _SET_HERE:
            raise ValueError(f"--vary {name}: that is set by {_SET_HERE[name]}")
        try:
            values = json.loads(f"[{text}]")
        except ValueError:
            values = [value.strip() for value in text.split(",")]
        if not values:
            raise ValueError(f"--vary {name}: give its values, such as num_keyframes=2,4")
        varied[name] = [typed_setting(name, value) for value in values]
    return varied


def methods_of(
    source: VideoModel,
    load: Callable[[Settings], VideoModel],
    wanted: Sequence[str],
    varied: Varied,
    work: Workload,
    frames_within: FramesWithin,
) -> list[Contender]:
    """The source, which is Full with no saving, and then those that are `wanted`. All run on the source's weights.

    `frames_within` is `Timer.frames_within`, with Divid's settings before its arguments.
    """
    most, pictures = source.model.method.frames_read(), source.processor.geometry.pictures

    def sharing(settings: Settings) -> VideoModel:
        loaded = load(settings)
        loaded.model.load_state_dict(source.model.state_dict(keep_vars=True), strict=False, assign=True)
        return loaded

    def rival(name: str, settings: Settings, flops: int) -> Contender:
        return Contender(name=name, settings=settings, flops=flops, loaded=sharing(settings))

    def at_the_same_latency(settings: Settings, ours: VideoModel, savings: Settings, told: str) -> Iterator[Contender]:
        def aks(frames: int) -> Settings:
            return {"framework": "aks", "budget": frames / most} | savings

        full = {"framework": "full"} | savings
        make_aks = (lambda frames: sharing(aks(frames))) if "aks" in wanted else None
        fewer, *kept = frames_within(settings, ours, sharing(full), make_aks)
        rivals = {"fewer_frames": full | {"num_frames": fewer * pictures}} | ({"aks": aks(*kept)} if kept else {})
        for kind, own in rivals.items():
            if kind in wanted:
                yield rival(f"{NAMES[kind]}, at the same latency{told}", own, work.rivals_flops(source, own))

    methods = [Contender(name="Source", settings={}, flops=work.rivals_flops(source, {}), loaded=source)]
    for index, own in enumerate(_combinations({name: values for name, values in varied.items() if name != _OF_AIM})):
        ours = sharing(settings := {"framework": "divid"} | own)
        config, target, told = ours.model.config, work.flops(ours), _spelt(own)
        savings = {"int8_tower": config.int8_tower, "change_threshold": config.change_threshold}
        if "full" in wanted and not index:
            methods.append(rival("Full", {"framework": "full"} | savings, methods[0].flops))
        if "divid" in wanted:
            methods.append(Contender(name=f"Divid{told}", settings=settings, flops=target, loaded=ours))
        if {"fewer_frames", "aks"} & set(wanted):
            methods += at_the_same_latency(settings, ours, savings, told)
        if "slow_fast" in wanted:  # It sees as many frames in full as Divid's tower does, or as each layer takes.
            names = ("temporal_grid", "keyframe_grid", "shortlist", "coarse_size")
            slow = {"framework": "slow_fast", "num_keyframes": config.shortlist or config.num_keyframes}
            slow |= savings | {name: getattr(config, name) for name in names}
            methods.append(rival(f"Slow-Fast{told}", slow, work.rivals_flops(source, slow)))
        for kind in (kind for kind in ("aks", "tome", "aim") if kind in wanted):
            for schedule in _combinations({_OF_AIM: varied[_OF_AIM]} if kind == "aim" and _OF_AIM in varied else {}):
                with located(f"{NAMES[kind]} (--method can leave it out)"):
                    budget, flops = work.fit(source, settings := {"framework": kind} | savings | schedule, target)
                methods.append(rival(NAMES[kind] + _spelt(own | schedule), settings | {"budget": budget}, flops))
    return list({method.name: method for method in methods}.values())


def _combinations(varied: Varied) -> Iterator[Settings]:
    for values in product(*varied.values()):
        yield {name: value for name, value in zip(varied, values, strict=True) if value is not None}


def _spelt(settings: Settings) -> str:
    return "".join(f", {name}={value}" for name, value in settings.items())
