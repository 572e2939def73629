"""Internal: what evaluations and comparisons need of a video, beyond its public methods."""

from collections.abc import Sequence

import torch

from divid.inference.encoded.encoding import encode
from divid.inference.encoded.verdict import check_finite
from divid.inference.model import VideoModel
from divid.inference.per_question import PerQuestionVideo
from divid.inference.video import Video
from divid.model.processing.script import Script
from divid.storage.files import StrPath
from divid.video.types import Clip

__all__ = ["next_tokens", "open_clip"]


def open_clip(
    loaded: VideoModel,
    clip: Clip,
    start: float | None = None,
    end: float | None = None,
    system: str | None = None,
    encoder: StrPath | None = None,
) -> Video:
    """`VideoModel.open` would sample the clip again, and might drop a still that began before the window."""
    if loaded.model.config.framework == "aks":
        return loaded._chosen(clip, start, end, system, encoder)
    return Video(loaded, encode(loaded.model, loaded.processor, clip, start, end, system))


def next_tokens(video: Video, question: str, answer: Sequence[int]) -> list[int]:
    """The model's first choice for each token of `answer`, given the tokens before it."""
    video = video._seen_for(question) if isinstance(video, PerQuestionVideo) else video
    asked = Script(video._owner.processor).question(question).ids
    tokens = torch.tensor([[*asked, *answer[:-1]]])
    voters = torch.arange(tokens.shape[1])[None] < len(asked)
    with video._running():
        cache = video._encoded.cache.fork()
        logits = video._owner.model(tokens, voter_mask=voters, cache=cache, logits_to_keep=len(answer)).logits[0]
    check_finite(logits)
    return logits.argmax(1).tolist()
