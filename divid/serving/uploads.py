"""`/v1/files`: videos that are sent once and then named by their id. Servers that share a cache share these."""

import hashlib
import json
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from divid.serving.errors import ApiError
from divid.serving.settings import UPLOAD_DAYS
from divid.storage.disk_cache import DiskCache
from divid.storage.files import atomic_folder, write_json
from divid.storage.versions import check_version
from divid.video.read import read_frames

ID = re.compile(r"file-[0-9a-f]{32}")

_VERSION = 1


class Uploads:
    """A folder for each, named by its content. None goes before it expires: a full store refuses new ones."""

    def __init__(self, folder: Path, limit_bytes: float) -> None:
        self._folder, self._limit = folder, limit_bytes

    def add(self, content: BinaryIO, filename: str, purpose: str) -> dict[str, Any]:
        content.seek(0)
        name, size = f"file-{hashlib.file_digest(content, 'sha256').hexdigest()[:32]}", content.tell()  # type: ignore[call-overload]
        now = int(time.time())
        about = {"id": name, "object": "file", "bytes": size, "filename": filename[:255], "purpose": purpose[:64]}
        about |= {"created_at": now, "expires_at": now + UPLOAD_DAYS * 86400, "status": "processed"}
        DiskCache(self._folder).prepare_folder()
        with FileLock(self._folder / ".lock"):
            others = [one for one in self.all() if one["id"] != name]
            if size + sum(one["bytes"] for one in others) > self._limit:
                advice = f"delete some, or wait until they expire after {UPLOAD_DAYS} days"
                raise ApiError(413, f"uploads may take {self._limit / 1e9:g} GB in all; {advice}", code="storage_full")
            if not (self._folder / name).exists():
                with atomic_folder(self._folder / name) as staged, (video := staged / "video").open("wb") as file:
                    content.seek(0)
                    shutil.copyfileobj(content, file)
                    file.flush()
                    try:
                        read_frames(video, 1, size=(16, 16))
                    except ValueError as error:
                        raise ApiError(400, str(error).replace(str(video), filename[:255]), param="file") from None
                    write_json(staged / "file.json", {"version": _VERSION} | about)
            write_json(self._folder / name / "file.json", {"version": _VERSION} | about)
        return about

    def about(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            if ID.fullmatch(name):
                about = json.loads((self._folder / name / "file.json").read_bytes())
                check_version(about.pop("version"), _VERSION, "upload")
                if about["expires_at"] > time.time():
                    return about
                shutil.rmtree(self._folder / name, ignore_errors=True)
        raise ApiError(404, f"there is no upload {name[:80]!r}", param="file_id", code="file_not_found")

    def all(self) -> list[dict[str, Any]]:
        found = []
        for path in sorted(self._folder.glob("file-*")):
            with suppress(ApiError):
                found.append(self.about(path.name))
        return found

    def path(self, name: str) -> Path:
        return self._folder / self.about(name)["id"] / "video"

    def delete(self, name: str) -> None:
        shutil.rmtree(self.path(name).parent, ignore_errors=True)
