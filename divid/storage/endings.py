"""The endings by which a file's name says that it is a video or an image."""

from pathlib import PurePath

VIDEO_ENDINGS = (
    *(".mp4", ".m4v", ".mkv", ".webm", ".avi", ".mov", ".qt", ".mpg", ".mpeg", ".m2v", ".vob", ".wmv", ".asf", ".flv"),
    *(".f4v", ".ogv", ".3gp", ".3g2", ".mts", ".m2ts", ".ts", ".mxf", ".dv", ".dav", ".divx", ".rm", ".rmvb", ".gif"),
    *(".mjpeg", ".mjpg", ".y4m", ".h264", ".h265", ".hevc", ".264", ".265"),
)
IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")


def is_video(path: PurePath | str) -> bool:
    return PurePath(path).suffix.lower() in VIDEO_ENDINGS


def is_image(path: PurePath | str) -> bool:
    return PurePath(path).suffix.lower() in IMAGE_ENDINGS
