"""The requests. A parameter that is not named here is refused, since ignoring it would give another answer."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from divid.serving.errors import ApiError
from divid.serving.settings import MAX_MESSAGES

Seconds = Annotated[float, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nothings(cls, given: Any) -> Any:
        """Clients write null, or an empty list, for what they do not use."""
        return (
            {key: value for key, value in given.items() if value not in (None, [])}
            if isinstance(given, dict)
            else given
        )


class VideoUrl(_Strict):
    """A data URL, an upload's id, or what the server's options allow; and how to read it."""

    url: str
    frames: Annotated[int, Field(ge=1)] | None = None
    start: Seconds | None = None
    end: Seconds | None = None
    speech: bool | None = None
    detail: Literal["auto", "high"] = "auto"


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _VideoPart(_Strict):
    type: Literal["video_url"]
    video_url: VideoUrl


class _ImagePart(_Strict):
    type: Literal["image_url"]
    image_url: VideoUrl


class _File(_Strict):
    file_id: str


class _FilePart(_Strict):
    type: Literal["file"]
    file: _File


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Annotated[_TextPart | _VideoPart | _ImagePart | _FilePart, Field(discriminator="type")]]

    @model_validator(mode="before")
    @classmethod
    def _text_is_one_part(cls, given: Any) -> Any:
        is_text = isinstance(given, dict) and isinstance(given.get("content"), str)
        return given | {"content": [{"type": "text", "text": given["content"]}]} if is_text else given

    def as_dict(self) -> dict[str, Any]:
        """As `read_messages` takes it. Each video or image stands as its `VideoUrl`."""
        parts: list[dict[str, Any]] = []
        for part in self.content:
            if isinstance(part, _TextPart):
                parts.append({"type": "text", "text": part.text})
            else:
                url = VideoUrl(url=part.file.file_id) if isinstance(part, _FilePart) else getattr(part, part.type)
                parts.append({"type": "video", "video": url})
        return {"role": "system" if self.role == "developer" else self.role, "content": parts}


class _JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('"json_schema" goes with that type, and with no other')
        return self

    def to_obey(self) -> dict[str, Any] | None:
        return self.json_schema.schema_ if self.json_schema else None if self.type == "text" else {"type": "object"}


class _StreamOptions(_Strict):
    include_usage: bool = False


class ChatRequest(_Strict):
    model: str
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=1)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Stop], Field(max_length=4)] = []
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These are accepted only at the value that asks for nothing.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    store: Literal[False] = False
    user: str = ""

    @model_validator(mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, given: Any) -> Any:
        is_one = isinstance(given, dict) and isinstance(given.get("stop"), str)
        return given | {"stop": [given["stop"]]} if is_one else given


class VideoRequest(_Strict):
    video_url: VideoUrl


class GroundRequest(VideoRequest):
    query: str = Field(max_length=1000)
    best_guess: bool = False


R = TypeVar("R", bound=_Strict)


def parse(kind: type[R], body: bytes) -> R:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = min(error.errors(include_input=False), key=lambda one: one["type"] != "extra_forbidden")
        param = ".".join(map(str, first["loc"]))[:200]
        cause = "this parameter is not supported" if first["type"] == "extra_forbidden" else first["msg"][:300]
        raise ApiError(400, f"{param or 'the request'}: {cause}", param=param or None) from None
