"""Published files of conversations and of captions for a whole clip."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from divid.data.datasets.records import Records, reading, video_name, whole
from divid.data.json_files import Row, read_rows
from divid.data.prompts import Prompts
from divid.data.samples import is_learnt
from divid.data.text_files import OnError, read_csv
from divid.data.values import to_text
from divid.storage.scratch import Scratch

_ROLES = {"human": "user", "gpt": "assistant"}
_PLACEHOLDER = re.compile(r"\n?<(?:image|video)>\n?")
_MEDIA_KEYS = ("video", "videos", "image", "images")
_HOUND = re.compile(r"sharevideogptv|llava_hound", re.IGNORECASE)
_HOUND_FPS = 2  # Its videos come as folders of frames, and LLaVA-Video's own loader gives them this rate.


def llava(path: Path, on_error: OnError) -> Records:
    """LLaVA's and ShareGPT's conversations about images, videos or nothing. A repeated id gets `#2`, `#3`..."""
    seen = Scratch()
    for index, (line, row) in enumerate(read_rows(path, on_error)):
        with reading(path, line, on_error):
            name = to_text(row.get("id", index))
            repeat, media = seen.count(name), _media(row, path)
            messages: list[Row] = [{"role": "system", "content": row["system"]}] if row.get("system") else []
            messages += _messages(row, media)
            while messages[-1:] and "loss" in messages[-1]:  # No answer that is learnt would see these.
                del messages[-2:]
                if len(messages) < 2:
                    raise ValueError("each of its answers is marked as not to be learnt")
            yield line, {"id": name if repeat == 1 else f"{name}#{repeat}", "video": media, "messages": messages}


def _media(row: Row, path: Path) -> str | list[Any] | None:
    """Several files play one after the other, and each of several images lasts a second."""
    if key := next((key for key in ("audio", "audios") if row.get(key)), None):
        raise ValueError(f'it has "{key}", and Divid hears no sound')
    files = [(key, file) for key in _MEDIA_KEYS for file in _listed(row.get(key))]
    parts: list[Any] = []
    for key, file in files:
        if key.startswith("image"):
            parts.append({"path": file, "end": 1} if len(files) > 1 else file)
        elif isinstance(file, str) and not file.endswith(".mp4") and _HOUND.search(f"{file} {path.name}"):
            parts.append({"path": file, "fps": _HOUND_FPS})
        else:
            parts += _listed(file)  # A video may be a list of its frames.
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts or None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _messages(row: Row, media: str | list[Any] | None) -> Iterator[Row]:
    asked = False
    for turn in row["messages" if "messages" in row and "conversations" not in row else "conversations"]:
        speaker, text = (turn["role"], turn["content"]) if "role" in turn else (turn["from"], turn["value"])
        role, text = _ROLES.get(speaker, speaker), to_text(text)
        if role == "user" and _PLACEHOLDER.search(text):
            if asked and isinstance(media, list) and len(media) > 1:
                keys = " and ".join(f'"{key}"' for key in _MEDIA_KEYS if row.get(key))
                raise ValueError(f"a later turn shows one of its {keys}, and Divid takes all of them in the first")
            if not media and not asked and any(map(_PLACEHOLDER.fullmatch, (text[:7], text[-7:]))):
                raise ValueError(f"it shows <image> or <video>, but has no file under {', '.join(_MEDIA_KEYS)}")
        if role == "user" and media:
            text = _PLACEHOLDER.sub("\n", text).strip() or Prompts().neutral
        asked |= role == "user"
        learnt = role != "assistant" or (is_learnt(turn) and is_learnt(row))
        yield {"role": role, "content": text} | ({} if learnt else {"loss": False})


def webvid(path: Path, on_error: OnError) -> Records:
    """A table whose `name` describes the whole clip. Paths are those of WebVid's download script."""
    question = {"role": "user", "content": Prompts().neutral}
    for line, row in read_csv(path, ["videoid", "page_dir", "name"], on_error):
        with reading(path, line, on_error):
            name = video_name(row["videoid"])
            if re.fullmatch(r"\d+[.,\s][\d.,\sEe+]+", name):  # A spreadsheet has taken it for a number.
                name = str(whole(name))
            messages = [question, {"role": "assistant", "content": row["name"]}]
            yield line, {"id": name, "video": Path(row["page_dir"], f"{name}.mp4").as_posix(), "messages": messages}
