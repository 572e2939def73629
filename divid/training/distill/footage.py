"""Many clips from a few videos: windows under a made-up camera, and brief inserts that only a few frames show."""

import random
import string
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

from divid.model.geometry import FrameReader, Size
from divid.training.distill.questions import COLOURS, Insert
from divid.video.read import probe, read_frames
from divid.video.types import Clip

_SHAPES = {"triangle": 3, "square": 4, "circle": 40}
_BOARDS = ("sign", "sign", "card", "label", "note", "banner")
_WORDS = (
    "exit open sale stop hotel menu north tools milk quiet entry radio sugar glass chair paper music water light green "
    "danger coffee office ocean pizza school friday bakery doctor museum circus tunnel jungle wallet camera"
)


def take(path: Path, others: Sequence[Path], reader: FrameReader, rng: random.Random) -> Clip:
    """A window of the video under another camera and light, at another speed. At times it cuts to another video."""
    info = probe(path)
    size, count = reader.geometry.size_for((info.height, info.width)), reader.num_frames
    own = rng.randrange(count // 4, 3 * count // 4 + 1) if others and count > 3 and rng.random() < 0.2 else count
    pictures = _shot(path, own, size, rng) + (_shot(rng.choice(others), count - own, size, rng) if own < count else [])
    duration = float(np.exp(rng.uniform(np.log(5), np.log(150))))
    return Clip(np.stack(pictures), (np.arange(len(pictures)) + 0.5) * duration / len(pictures), duration)


def rearranged(clip: Clip, pictures_a_frame: int, rng: random.Random) -> Clip:
    """The same frames, at times backwards or fewer, so that the tower need not see them again."""
    order = np.arange(len(clip.times) // pictures_a_frame * pictures_a_frame).reshape(-1, pictures_a_frame)
    order = order[:: rng.choice((1, 1, -1))]
    if rng.random() < 0.2:
        order = order[: rng.randint(-(-len(order) // 3), len(order))]
    share, stretch = order.size / len(clip.times), rng.uniform(0.5, 2)
    return (
        Clip(clip.frames[order.ravel()], clip.times[: order.size] * stretch, clip.duration * share * stretch)
        if order.size
        else clip
    )


def with_inserts(
    clip: Clip, pictures_a_frame: int, donors: Sequence[Path], name_of: Callable[[Image.Image], str], rng: random.Random
) -> tuple[Clip, list[Insert]]:
    """A copy with up to three things that each show for one to three frames: a sign, a shape or a donor's picture."""
    pixels, frames, inserts = clip.frames.copy(), len(clip.times) // pictures_a_frame, list[Insert]()
    height, width = pixels.shape[1:3]
    kinds = rng.sample(["sign", "shape", *["picture"] * bool(donors)], rng.randint(1, 2))
    kinds += ["sign"] * (len(kinds) == 1 and kinds != ["sign"])
    firsts = rng.sample(range(0, frames, 3), min(len(kinds), -(-frames // 3)))
    for kind, first, colour in zip(kinds, firsts, rng.sample(COLOURS, len(kinds)), strict=False):
        if kind == "picture":
            donor = _donor(rng.choice(donors), rng)
            side = rng.uniform(0.25, 0.6) if rng.random() < 0.7 else 1
            patch, name = donor.resize((max(int(side * width), 1), max(int(side * height), 1))), name_of(donor)
        else:
            patch, name = (_sign if kind == "sign" else _shape)(colour, min(height, width), rng)
        place = tuple(
            rng.randint(*sorted((0, room - side))) for room, side in zip((width, height), patch.size, strict=True)
        )
        own = range(first, min(first + rng.choice((1, 2, 2, 3)), frames))
        for picture in pixels[own.start * pictures_a_frame : own.stop * pictures_a_frame]:
            (shown := Image.fromarray(picture)).paste(patch, (place[0], place[1]), patch.convert("RGBA"))
            picture[:] = shown
        inserts.append(Insert(name, tuple(own), is_sign=kind == "sign"))
    return Clip(pixels, clip.times, clip.duration), inserts


def _shot(path: Path, count: int, size: Size, rng: random.Random) -> list[np.ndarray]:
    duration = probe(path).duration
    start = rng.uniform(0, 0.5) * duration
    frames = read_frames(
        path, count, size=(2 * size[0], 2 * size[1]), start=start, end=rng.uniform(start + 0.4 * duration, duration)
    ).frames
    views = np.array([[rng.uniform(0.5, 1), rng.random(), rng.random()] for _ in range(2)])  # share, left and top
    camera, mirrored = rng.choice(("still", "still", "moving", "shaky")), rng.random() < 0.5
    brightness, colour = rng.uniform(0.6, 1.2), rng.uniform(0.5, 1.3)
    pictures = []
    for index, frame in enumerate(frames):
        share, left, top = views[0] + (views[1] - views[0]) * index / len(frames) * (camera == "moving")
        if camera == "shaky":
            share, left, top = rng.uniform(0.7, 0.9), rng.random(), rng.random()
        corner = np.array([left, top]) * (1 - share)
        box = np.concatenate([corner, corner + share]).clip(0, 1) * (2 * frame.shape[1::-1])
        picture = Image.fromarray(frame).resize(size[::-1], Image.Resampling.BICUBIC, tuple(box))
        picture = ImageEnhance.Color(ImageEnhance.Brightness(picture).enhance(brightness)).enhance(colour)
        pictures.append(np.asarray(ImageOps.mirror(picture) if mirrored else picture))
    return pictures


def _donor(path: Path, rng: random.Random) -> Image.Image:
    return Image.fromarray(rng.choice(list(read_frames(path, 8, size=(512, 512)).frames)))


def _sign(colour: str, side: int, rng: random.Random) -> tuple[Image.Image, str]:
    height = max(round(side * rng.uniform(0.03, 0.09)), 2)
    word = rng.choice(_WORDS.split()) if rng.random() < 0.85 else "".join(rng.choices(string.digits, k=4))
    word, font = word.upper() if rng.random() < 0.7 else word.title(), ImageFont.load_default(height)
    patch = Image.new("RGB", (int(font.getlength(word)) + height, int(height * rng.uniform(1.4, 2))), colour)
    ink = "white" if colour in ("red", "blue", "green", "purple") else "black"
    ImageDraw.Draw(patch).text((patch.width / 2, patch.height / 2), word, ink, font, "mm")
    return patch, f"{colour} " * (rng.random() < 0.7) + rng.choice(_BOARDS)


def _shape(colour: str, side: int, rng: random.Random) -> tuple[Image.Image, str]:
    shape, radius = rng.choice(list(_SHAPES)), max(round(side * rng.uniform(0.04, 0.12)), 1)
    patch = Image.new("RGBA", (2 * radius, 2 * radius))
    ImageDraw.Draw(patch).regular_polygon((radius, radius, radius), _SHAPES[shape], fill=colour)
    return patch, f"{colour} {shape}"
