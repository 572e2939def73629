"""What a config or a checkpoint may name: every method, vision tower and VLM. A new one gets a line here."""

from divid.model.backbones import encoders, llava_onevision, qwen_vl, smolvlm
from divid.model.backbones.language import check_language_model
from divid.model.baselines import aim, aks, fusion, literal, slow_fast, tome
from divid.model.config import DividConfig, check_choice
from divid.model.methods import Divid, Method

METHODS: dict[str, type[Method]] = {
    "divid": Divid,
    "full": Method,
    "slow_fast": slow_fast.SlowFast,
    "literal": literal.Literal,
    "aks": aks.AKS,
    "tome": tome.ToMe,
    "aim": aim.AIM,
}
VLMS = smolvlm.VLMS | llava_onevision.VLMS | qwen_vl.VLMS
TOWERS = encoders.TOWERS | smolvlm.TOWERS | qwen_vl.TOWERS


def method_class(framework: str) -> type[Method]:
    check_choice("framework", framework, METHODS)
    return METHODS[framework]


def method_of(config: DividConfig) -> Method:
    """The method that `config` asks for. This refuses settings that do not go together."""
    config.check()
    check_language_model(config.text_config)
    if (kind := TOWERS.get(config.vision_config.model_type)) is None:
        raise ValueError(
            f"a {config.vision_config.model_type!r} tower is not supported; these are: {', '.join(sorted(TOWERS))}"
        )
    method = method_class(config.framework)
    as_in_the_paper = (config.router, config.fusion, config.fusion_every, config.branch_lora) == (
        "soft",
        "attention",
        1,
        0,
    )
    return (fusion.FusionAblation if method is Divid and not as_in_the_paper else method)(config, kind)
