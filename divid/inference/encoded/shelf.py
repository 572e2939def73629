"""What a question has had made for a frame, in the disk cache beside its video."""

from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from divid.storage.disk_cache import DiskCache, digest


class DiskShelf:
    """One entry a frame, so that a question writes only what it added."""

    def __init__(self, disk: DiskCache, video_key: str) -> None:
        self._disk, self._video_key = disk, video_key

    def get(self, name: str, frame: int) -> list[Tensor] | None:
        def read(path: Path) -> list[Tensor]:
            tensors = load(path.read_bytes())
            return [tensors[str(index)] for index in range(len(tensors))]

        return self._disk.get(digest(self._video_key, name, frame), read)

    def put(self, name: str, frame: int, values: list[Tensor]) -> None:
        tensors = {str(index): value.cpu().contiguous() for index, value in enumerate(values)}
        self._disk.put(digest(self._video_key, name, frame), lambda path: path.write_bytes(save(tensors)))
