"""Which commit of a hub id is loaded, and how to fetch it for a machine with no network."""

import os

from divid.storage.files import StrPath

# A new commit of a default model would change its answers, and stored videos would no longer be its own.
_PINNED = {
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": "9cda5c165b28c68a52e9bb542d2b89f0f6963709",
    "HuggingFaceTB/SmolVLM2-500M-Video-Instruct": "4cde9d208e19519c36917aa170fffc7e381aa0ad",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "openai/whisper-small": "973afd24965f72e36ca33b3055d56a652f456b4d",
}


def revision_of(name: StrPath | None) -> str:
    """The `revision` to load a hub id at. A folder has no use for it."""
    return _PINNED.get(os.fspath(name or ""), "main")


def download_advice(name: StrPath) -> str:
    """What to do about a model that the hub did not give."""
    from huggingface_hub.constants import HF_HUB_CACHE

    revision = f" --revision {revision_of(name)}" * (name in _PINNED)
    return (
        f'If this machine has no network, run `hf download {name}{revision} --exclude "onnx/*" --local-dir FOLDER` on'
        " one that has, copy FOLDER here and give it as the model (--model FOLDER). Or leave --local-dir out, copy"
        f" models--{str(name).replace('/', '--')} from that machine's cache into {HF_HUB_CACHE},"
        " and set HF_HUB_OFFLINE=1"
    )
