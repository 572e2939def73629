"""Which layer a config asks for."""

from .._config import DividConfig
from .._layer import DividLayer, PackedLayer
from ._fusion import AddLayer, HeadFusionLayer, TwoStreamLayer
from ._rivals import LiteralLayer, SingleBranchLayer

LAYERS = (DividLayer, SingleBranchLayer, LiteralLayer, HeadFusionLayer, TwoStreamLayer, AddLayer)


def layer_class(config: DividConfig) -> type[PackedLayer]:
    if config.framework != "divid":
        return LiteralLayer if config.framework == "literal" else SingleBranchLayer
    if config.fusion == "head":
        return HeadFusionLayer
    if config.fusion != "attention" or config.fusion_every > 1 or config.branch_lora:
        return TwoStreamLayer
    return AddLayer if config.router == "add" else DividLayer
