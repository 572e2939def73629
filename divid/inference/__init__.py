"""Asking a video questions: encode it once, then ask, ground and chat."""

from divid.inference.answer import Answer
from divid.inference.model import VideoModel, load
from divid.inference.video import Chat, Video

__all__ = ["Answer", "Chat", "Video", "VideoModel", "load"]
