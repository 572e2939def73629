"""The arguments and options that several commands share."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

VideoPath = Annotated[Path, typer.Argument(metavar="VIDEO", help="A video, an image, or a folder of frames.")]
Model = Annotated[str | None, typer.Option(help="A model folder or hub id; by default a converted SmolVLM2-500M.")]
Frames = Annotated[int | None, typer.Option(min=1, help="How many frames to read; by default the model's number.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1; by default a GPU if there is one.")]
Encoder = Annotated[str | None, typer.Option(help="The SigLIP model that indexes; by default SigLIP2-base at 224 px.")]
Calibration = Annotated[Path | None, typer.Option(help="A file that divid calibrate wrote for this model.")]
Speech = Annotated[bool, typer.Option(help="Use what is said, from the subtitles or else from the sound.")]
SpeechModel = Annotated[str | None, typer.Option(help="The Whisper that transcribes; by default whisper-small.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON: one object a result, one a line.")]
Dtype = Annotated[str | None, typer.Option(help="int8, float32, bfloat16 or float16; by default the device's.")]
Check = Annotated[bool, typer.Option(help="Let the model check each candidate; otherwise the index alone decides.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, as section.key=value.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="What divid.load takes, such as num_keyframes=4. Repeat it."),
]


class Command(TyperCommand):
    """A command that drops none of its arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            takes_a_value = not getattr(option, "is_flag", False) or option.secondary_opts
            if count > 1 and takes_a_value and not option.multiple:
                raise ValueError(
                    f"{' or '.join(option.opts + option.secondary_opts)} is given {count} times; give it once"
                )
        return super().parse_args(ctx, args)


def parse_settings(given: list[str] | None, option: str = "--set") -> dict[str, str]:
    """The values of `--set`, still as text."""
    if malformed := [text for text in given or () if "=" not in text]:
        raise ValueError(f"{option} {malformed[0]}: write it as name=value, such as selection=debiased")
    settings: dict[str, str] = {}
    for name, _, value in (map(str.strip, text.partition("=")) for text in given or ()):
        if settings.setdefault(name, value) != value:
            raise ValueError(f"{option} {name} is given twice, as {settings[name]} and as {value}; leave one out")
    return settings


def read_schema(path: Path | None) -> dict[str, Any] | None:
    """The value of `--schema`."""
    from divid.data.json_files import read_json

    if not isinstance(schema := path and read_json(path), dict | None):
        raise ValueError(f"{path}: a JSON Schema must be an object")
    return schema


@contextmanager
def starting() -> Iterator[None]:
    """For imports and loading. They make a million objects that stay, which the collector would walk many times."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
