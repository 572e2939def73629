"""Errors as OpenAI's clients expect them."""

from typing import Any

from divid.hub.errors import ModelError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """The library raises a ValueError for bad input. Anything else is the server's fault, and is not spelt out."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValueError) and not isinstance(error, ModelError):
            return cls(400, str(error))
        return cls(500, "the server has failed at this request; its log says why")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class ClientGoneError(ApiError):
    """Nobody is waiting for this work any more."""

    def __init__(self) -> None:
        super().__init__(499, "the client has gone away")
