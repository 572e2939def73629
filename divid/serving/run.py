"""Starting and ending a server."""

import signal
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from divid.extras import require
from divid.serving.settings import ServerSettings

if TYPE_CHECKING:
    from divid.inference.model import VideoModel


def serve(load: "Callable[[], VideoModel]", name: str | None, settings: ServerSettings) -> None:
    """Run until SIGTERM or Ctrl-C, which let the requests in hand finish. The port is taken before the model loads."""
    for module in ("uvicorn", "fastapi", "prometheus_client", "python_multipart"):
        require(module, extra="serve", purpose="divid serve")
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listening:
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listening.bind((settings.host, settings.port))
        except OSError as error:
            raise OSError(f"{settings.host}, port {settings.port}: {error.strerror}; choose another --port") from None
        model = load()
        import uvicorn

        from divid.model.loading import DEFAULT_MODEL
        from divid.searching.calibration import Calibrations
        from divid.serving.app import make_app
        from divid.serving.service import Service
        from divid.serving.videos import hand_on_warnings

        Calibrations(settings.calibration)  # A bad file is refused now, and not at each request.
        hand_on_warnings()
        app = make_app(Service(model, name or DEFAULT_MODEL, settings), settings)
        listening.listen(1024)
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises them again once it has shut down.
            signal.signal(number, lambda *_: sys.exit(0))
        host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
        print(
            f"Open http://{host}:{listening.getsockname()[1]} in a browser; the API is at /v1",
            file=sys.stderr,
            flush=True,
        )
        uvicorn.Server(uvicorn.Config(app, log_level="warning", server_header=False)).run([listening])
