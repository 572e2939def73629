"""What a server allows. Each limit is an option of `divid serve`."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

MAX_MESSAGES, MAX_IMAGES, UPLOAD_DAYS = 64, 16, 7


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The defaults are safe: this machine only, none of its files, and no URL."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    media_dir: Path | None = None
    allowed_hosts: tuple[str, ...] = ()
    max_request_mb: float = 64
    max_upload_mb: float = 2048
    uploads_gb: float = 10
    max_frames: int = 128
    max_tokens: int = 4096
    max_batch: int = 32
    max_requests: int = 64
    memory_gb: float = 4
    speech: bool = True
    speech_model: str | None = None
    encoder: str | None = None
    calibration: Path | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("--api-key is empty")
        if self.api_key is None and not is_loopback(self.host):
            raise ValueError(f"--host {self.host!r} can be reached from other machines, so it needs --api-key")
        if self.media_dir is not None and not self.media_dir.is_dir():
            raise NotADirectoryError(f"{self.media_dir}: --media-dir must be a folder")
        if odd := [host for host in self.allowed_hosts if not host or set(host) & set("/*@ ")]:
            raise ValueError(
                f"--allow-host {odd[0]!r}: give one host's name, such as cdn.example.com or localhost:9000"
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
