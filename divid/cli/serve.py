"""`divid serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from divid.cli.options import (
    Calibration,
    Device,
    Encoder,
    Model,
    Settings,
    Speech,
    SpeechModel,
    parse_settings,
    starting,
)
from divid.serving.settings import ServerSettings

if TYPE_CHECKING:
    from divid.inference.model import VideoModel

_USUAL = ServerSettings()


def serve(
    model: Model = None,
    host: Annotated[str, typer.Option(help="Any address but this machine's own needs --api-key.")] = _USUAL.host,
    port: Annotated[int, typer.Option(min=0, max=65535)] = _USUAL.port,
    api_key: Annotated[str | None, typer.Option(envvar="DIVID_API_KEY", help="What clients must send.")] = None,
    media_dir: Annotated[Path | None, typer.Option(help="Let requests name the files in this folder.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="Fetch URLs from this host. Repeat it.")] = None,
    max_request_mb: Annotated[
        float, typer.Option(min=0, help="Of a request, or a fetched video.")
    ] = _USUAL.max_request_mb,
    max_upload_mb: Annotated[float, typer.Option(min=0, help="Of one file for /v1/files.")] = _USUAL.max_upload_mb,
    uploads_gb: Annotated[float, typer.Option(min=0, help="Of all those files together.")] = _USUAL.uploads_gb,
    max_frames: Annotated[int, typer.Option(min=1, help="The most that a request may ask for.")] = _USUAL.max_frames,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer to ask for.")] = _USUAL.max_tokens,
    max_batch: Annotated[int, typer.Option(min=1, help="Answers that are decoded together.")] = _USUAL.max_batch,
    max_requests: Annotated[int, typer.Option(min=1, help="Requests that run or wait.")] = _USUAL.max_requests,
    memory_gb: Annotated[float, typer.Option(min=0, help="For the encoded videos that are kept.")] = _USUAL.memory_gb,
    speech: Speech = True,
    speech_model: SpeechModel = None,
    encoder: Encoder = None,
    calibration: Calibration = None,
    device: Device = None,
    settings: Settings = None,
) -> None:
    """Answer OpenAI's chat completions about videos, and show a page to try it on."""
    own = {name: value for name, value in locals().items() if hasattr(_USUAL, name)}
    allowed, given = ServerSettings(**own, allowed_hosts=tuple(allow_host or ())), parse_settings(settings)
    from divid.serving import run

    def load() -> "VideoModel":
        with starting():
            from divid.inference.settings import load_with

            return load_with(model, given, device=device)

    run.serve(load, model, allowed)
