"""Opening a file with FFmpeg, and finding the video in it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from divid.video.arguments import MAX_FRAME_PIXELS, check_frame_size
from divid.video.local import LocalFile

BARE_FORMATS = ("h264", "hevc", "vvc", "m4v", "mpegvideo", "obu", "av1", "mjpeg", "jpeg_pipe")  # With no timestamps.
# Only formats that hold their own data. Playlists (HLS, DASH, concat, SDP) would open other files or the network,
# and FFmpeg would play a .txt as terminal art.
_FORMATS = (
    *("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "live_flv", "asf", "ogg", "gif", "ivf", "yuv4mpegpipe"),
    *("mxf", "nut", "dv", "rm", "wtv", *BARE_FORMATS),
)
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
_OPTIONS = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "file", **_DECODER_OPTIONS}


@contextmanager
def open_container(file: LocalFile) -> Iterator[InputContainer]:
    """Open a local video. Any error of FFmpeg's becomes one that names the file."""
    try:
        container = av.open(file.handle(), "r", options=_OPTIONS, metadata_errors="replace")
    except av.FFmpegError as error:
        raise ValueError(
            f"{file.name}: is not a video or image that can be read; it may be another kind of file, a playlist,"
            f" or a download that stopped before its index ({error.strerror})"
        ) from None
    with container:
        try:
            yield container
        except av.FFmpegError as error:
            raise ValueError(f"{file.name}: cannot be read ({error.strerror})") from None


def format_of(container: InputContainer) -> str:
    """FFmpeg's first name for the format: "mov" stands for MP4 too, and "matroska" for WebM."""
    return container.format.name.partition(",")[0]


def video_streams(name: str, container: InputContainer) -> list[VideoStream]:
    """The streams that may be the video: not cover art, and in a codec that can be decoded."""
    if container.metadata.get("major_brand") in ("heic", "heix", "mif1", "avif"):  # Each stream is only one tile.
        raise ValueError(f"{name}: HEIF images cannot be read; convert it to JPEG or PNG")
    art = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & art]
    if not streams:
        raise ValueError(f"{name}: has no video stream" + (", only cover art" if container.streams.video else ""))
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise ValueError(f"{name}: PyAV has no decoder for this video's codec; convert it to H.264")
    for stream in streams:
        check_frame_size(name, (stream.height, stream.width))
    return streams


def only_stream(container: InputContainer, index: int, **options: str) -> VideoStream:
    """Ignore all other streams, and set up a decoder of one thread, so that an error belongs to the last packet."""
    stream = container.streams[index]
    assert isinstance(stream, VideoStream)
    for other in container.streams:
        other.discard = Discard.default if other is stream else Discard.all
    stream.codec_context.thread_count = 1
    stream.codec_context.options = {**_DECODER_OPTIONS, **options}
    return stream


def decoder_of(stream: VideoStream) -> VideoCodecContext:
    """The stream's own decoder, or libvpx for a WebM with an alpha channel, which FFmpeg's own would pass over."""
    own, library = stream.codec_context, _ALPHA_DECODERS.get(stream.codec.canonical_name)
    if library is None or {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode") != "1":
        return own
    decoder = av.CodecContext.create(library, "r")
    assert isinstance(decoder, VideoCodecContext)
    for setting in ("thread_count", "options", "color_range", "colorspace", "color_primaries", "color_trc"):
        setattr(decoder, setting, getattr(own, setting))
    return decoder


def numbered(packet: "av.Packet[Any]", number: int) -> "av.Packet[Any]":
    """The packet with `number` for its pts. The decoder hands that on, so it says where each frame came from."""
    if packet.is_discard:  # An edit list hides it, and the decoder would swallow its frame.
        hidden, packet = packet, av.Packet(bytes(packet))
        for side_data in hidden.iter_sidedata():
            packet.set_sidedata(side_data)
    packet.pts = number
    return packet


def packets_of(container: InputContainer, streams: list[Any]) -> Iterator["av.Packet[Stream]"]:
    """The packets of these streams that hold data, from the current position on."""
    # After the last packet, PyAV trips over any stream that first appeared in the middle of the file.
    with suppress(IndexError):
        yield from (packet for packet in container.demux(streams) if packet.size)
