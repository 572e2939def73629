"""What a config asks for: its tower, its layer with the selection and the router, and its rules for the planner."""

from torch import nn

from divid.model.backbones import keeps_aspect
from divid.model.config import BUDGETED, SELECTIONS, DividConfig
from divid.model.layer import DividLayer, SoftRouter
from divid.model.rows.block import PackedLayer
from divid.model.rows.frames import VideoRows
from divid.model.rows.planner import Rules
from divid.model.tower import Connector, Tower
from divid.model.variants.budgeted.aim import PrunedLayer, is_pruned
from divid.model.variants.budgeted.budget import rows_kept
from divid.model.variants.budgeted.merging import HalvingConnector, MergingConnector
from divid.model.variants.budgeted.tome import MergingTower
from divid.model.variants.fusion import AddLayer, EvenRouter, HeadFusionLayer, ScalarRouter, TwoStreamLayer
from divid.model.variants.rivals import LiteralLayer, SingleBranchLayer
from divid.model.vision.feeding import FedTower
from divid.model.vision.oblong import OblongTower

LAYERS = (DividLayer, SingleBranchLayer, PrunedLayer, LiteralLayer, HeadFusionLayer, TwoStreamLayer, AddLayer)
_SINGLE_BRANCH = ("full", "slow_fast", *BUDGETED)
_MERGING = {"tome": (MergingTower, MergingConnector), "aim": (Tower, HalvingConnector)}


def make_tower(config: DividConfig) -> tuple[FedTower, nn.Module]:
    """The tower and its connector."""
    if keeps_aspect(config.vision_config):
        return (oblong := OblongTower(config)), oblong.part_with_mergers()
    tower_class, connector_class = _MERGING.get(config.framework, (Tower, Connector))
    return (tower := tower_class(config)), connector_class(config, tower.width)


def make_layer(config: DividConfig, index: int) -> PackedLayer:
    if config.framework in _SINGLE_BRANCH:
        return (PrunedLayer if is_pruned(config, index) else SingleBranchLayer)(config, index)
    selection = SELECTIONS[config.selection](config.num_keyframes, index)
    return _layer_class(config)(config, index, selection, _router(config))


def rules_of(config: DividConfig) -> Rules:
    top_k = 0 if config.framework in _SINGLE_BRANCH else config.num_keyframes
    probe = () if config.shortlist else SELECTIONS[config.selection]._probe(config)  # Scouting asks it there.
    return Rules(config=config, geometry=video_rows_of(config), top_k=top_k, probe=probe)


def video_rows_of(config: DividConfig) -> VideoRows:
    slow = config.framework == "slow_fast"
    return VideoRows(
        per_frame=rows_kept(config) if config.framework in ("full", *BUDGETED) else config.temporal_grid**2,
        slow_frames=config.num_keyframes * slow,
        per_slow_frame=config.keyframe_grid**2 * slow,
        end_rows=int(config.video_end_row),
    )


def _layer_class(config: DividConfig) -> type[DividLayer]:
    if config.framework == "literal":
        return LiteralLayer
    if config.fusion == "head":
        return HeadFusionLayer
    if config.fusion != "attention" or config.fusion_every > 1 or config.branch_lora:
        return TwoStreamLayer
    return AddLayer if config.router == "add" else DividLayer


def _router(config: DividConfig) -> nn.Module:
    if config.router == "soft":
        gates = config.text_config.num_attention_heads if config.fusion == "head" else 1
        return SoftRouter(config.text_config.hidden_size, 2 * gates)
    return ScalarRouter() if config.router == "scalar" else EvenRouter()
