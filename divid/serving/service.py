"""What the endpoints do, apart from HTTP. These methods block, so each request calls them on a thread."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from divid.inference.answer import Answer
from divid.inference.model import VideoModel
from divid.inference.video import Begun
from divid.model.backbones.language import check_length
from divid.model.kv_cache import DividCache
from divid.model.messages import Dialogue, read_messages
from divid.model.running import evaluating
from divid.serving.errors import ApiError
from divid.serving.generation import Event, Generation, Sampler
from divid.serving.media import resolve
from divid.serving.metrics import Metrics
from divid.serving.protocol import ChatRequest, GroundRequest, VideoUrl
from divid.serving.scheduler import Scheduler
from divid.serving.settings import MAX_IMAGES, ServerSettings
from divid.serving.uploads import Uploads
from divid.serving.videos import VideoPool, named
from divid.storage.disk_cache import cache_home
from divid.video.read import probe

_USUAL_TOKENS = 512


class Prompted(NamedTuple):
    """What a response says besides the answer's text."""

    prompt_tokens: int
    cached_tokens: int
    warnings: list[str]
    finish: Callable[[list[int], bool], Answer] | None


class Service:
    def __init__(self, model: VideoModel, name: str, settings: ServerSettings) -> None:
        self.name, self.metrics, self._model, self._settings = name, Metrics(), model, settings
        self.uploads = Uploads(cache_home() / "uploads", settings.uploads_gb * 1e9)
        self._videos = VideoPool(model, settings, self.metrics)
        self._scheduler = Scheduler(model.model, settings.max_batch, self.metrics)

    def answer(self, request: ChatRequest, emit: Callable[[Event], None], gone: threading.Event) -> Prompted:
        """Returns once the answer has joined the batch. From then on, `emit` gets it piece by piece."""
        if request.model != self.name:
            raise ApiError(404, f"this server has only the model {self.name!r}", param="model", code="model_not_found")
        most, limit = request.max_completion_tokens or request.max_tokens, self._settings.max_tokens
        if most is not None and most > limit:
            raise ApiError(400, f"max_tokens is {most}; the limit is {limit}", param="max_tokens")
        if request.max_tokens not in (None, most):
            raise ApiError(400, "max_tokens and max_completion_tokens differ; give one", param="max_tokens")
        most, sampler = most or min(_USUAL_TOKENS, limit), Sampler(request, self._model)
        dialogue = read_messages([message.as_dict() for message in request.messages])
        if len(dialogue.texts) % 2 == 0:
            raise ApiError(400, "the last message must be the user's", param="messages")
        held, known, prompted = None, False, list[Prompted]()
        if len(dialogue.media) == 1:
            media = resolve((how := dialogue.media[0].source).url, self._settings, self.uploads)
            held, known = self._videos.get(media, how, dialogue.system, gone)

        def begin() -> Generation:
            *earlier, question = dialogue.texts
            if held is None:
                begun = self._begin_afresh(dialogue, most)
            else:
                with named(media):
                    begun = held.video.begin(question, list(zip(earlier[::2], earlier[1::2], strict=True)), most)
            prompted.append(
                Prompted(len(begun.prompt), begun.video_tokens * known, held.warnings if held else [], begun.finish)
            )
            return Generation(begun, sampler, self._model, most, request.stop, emit, gone)

        try:
            self._scheduler.add(begin, gone)
        finally:
            self._videos.trim()
        return prompted[0]

    def prepare(self, how: VideoUrl, gone: threading.Event) -> dict[str, Any]:
        """Encode a video ahead of its questions."""
        (video, warnings, _), _ = self._videos.get(resolve(how.url, self._settings, self.uploads), how, None, gone)
        self._videos.trim()
        about = {"duration": video.duration, "times": video.times, "transcript": video.transcript}
        return {"object": "video", **about, "warnings": warnings}

    def ground(self, request: GroundRequest, gone: threading.Event) -> dict[str, Any]:
        media = resolve(request.video_url.url, self._settings, self.uploads)
        held, _ = self._videos.get(media, request.video_url, None, gone)
        try:
            with named(media):
                answer = held.video.ground(request.query, best_guess=request.best_guess)
        finally:
            self._videos.trim()
        return {"object": "grounding", **answer.to_dict(), "warnings": held.warnings}

    def _begin_afresh(self, dialogue: Dialogue, most: int) -> Begun:
        """Text alone, or several images. Nothing of these is kept for another request."""
        if len(dialogue.media) > MAX_IMAGES:
            raise ApiError(400, f"a request may have {MAX_IMAGES} images", param="messages")
        images = [resolve(one.source.url, self._settings, self.uploads) for one in dialogue.media]
        for image, one in zip(images, dialogue.media, strict=True):
            with named(image):
                if probe(image.source).frame_count > 1 or one.source != VideoUrl(
                    url=one.source.url, detail=one.source.detail
                ):
                    raise ApiError(400, "a request may have one video, or else only plain images", param="messages")
        messages: list[Any] = [
            {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(dialogue.texts)
        ]
        parts = [{"type": "image", "image": image.source} for image in images]
        messages[0]["content"] = [*parts, {"type": "text", "text": dialogue.texts[0]}]
        system = [] if dialogue.system is None else [{"role": "system", "content": dialogue.system}]
        model = self._model.model
        inputs = self._model.processor.apply_chat_template(system + messages, add_generation_prompt=True, tokenize=True)
        check_length(model.config.text_config, inputs["input_ids"].shape[1] + most)
        with evaluating(model):
            logits = model(**inputs, cache=(cache := DividCache()), logits_to_keep=1).logits[0, 0]
        return Begun(cache, logits, inputs["input_ids"][0].tolist(), 0, None)
