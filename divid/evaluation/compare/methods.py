"""The methods to compare: Divid in each of its settings, and the rivals that are matched to each."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from divid.data.values import choose
from divid.evaluation.compare.budgets import Workload
from divid.inference.model import VideoModel
from divid.inference.settings import MODEL_SETTINGS, typed_setting
from divid.storage.disk_cache import digest
from divid.storage.versions import located

NAMES = {"full": "Full", "slow_fast": "Slow-Fast", "divid": "Divid", "aks": "AKS", "tome": "ToMe", "aim": "AIM"}
_SET_HERE = {"framework": "--method", "budget": "Divid's FLOPs", "num_frames": "--frames"}
_OF_AIM = "prune_layers"

Settings = dict[str, Any]
Varied = Mapping[str, Sequence[Any]]


@dataclass(frozen=True, kw_only=True)
class Method:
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
    source: VideoModel, load: Callable[[Settings], VideoModel], wanted: Sequence[str], varied: Varied, work: Workload
) -> list[Method]:
    """The source, which is Full with no saving, and then those that are `wanted`. All run on the source's weights."""

    def sharing(settings: Settings) -> VideoModel:
        loaded = load(settings)
        loaded.model.load_state_dict(source.model.state_dict(keep_vars=True), strict=False, assign=True)
        return loaded

    def rival(name: str, settings: Settings, flops: int) -> Method:
        return Method(name=name, settings=settings, flops=flops, loaded=sharing(settings))

    methods = [Method(name="Source", settings={}, flops=work.rivals_flops(source, {}), loaded=source)]
    for index, own in enumerate(_combinations({name: values for name, values in varied.items() if name != _OF_AIM})):
        ours = sharing(settings := {"framework": "divid"} | own)
        config, target, told = ours.model.config, work.flops(ours), _spelt(own)
        savings = {"int8_tower": config.int8_tower, "change_threshold": config.change_threshold}
        if "full" in wanted and not index:
            methods.append(rival("Full", {"framework": "full"} | savings, methods[0].flops))
        if "divid" in wanted:
            methods.append(Method(name=f"Divid{told}", settings=settings, flops=target, loaded=ours))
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
