"""Reading frames, with their true times, from videos, images and lists of clips. Needs no torch."""

from divid.video.read import probe, read_frames
from divid.video.types import Clip, VideoInfo

__all__ = ["Clip", "VideoInfo", "probe", "read_frames"]
