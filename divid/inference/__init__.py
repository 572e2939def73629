"""Asking a video questions: encode it once, then ask, ground and chat."""

from ._answer import Answer
from ._model import VideoModel, load
from ._video import Chat, Video

__all__ = ["Answer", "Chat", "Video", "VideoModel", "load"]
