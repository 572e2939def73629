"""Grading free answers with an LLM behind an OpenAI-compatible endpoint."""

import os
import re
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from divid.data.values import final_parts
from divid.extras import require
from divid.progress import track
from divid.storage.disk_cache import DiskCache, cache_home, digest

if TYPE_CHECKING:
    from openai import OpenAI

PROMPT = """\
You grade answers to questions about a video. An answer is right if it means the same as the reference, in any words.

Question: {question}
Reference: {reference}
Answer to grade: {answer}

Reply with one JSON object and nothing else. Its key "correct" is "yes" or "no". Its key "score" is a whole number \
from 0 (unrelated to the reference) to 5 (the same meaning)."""

_BLANK = re.compile(r"\{(question|reference|answer)\}")
_CORRECT = re.compile(r"\b(?:correct|pred|verdict)\W{0,2}[:=]\W{0,4}(yes|no|true|false)\b(?!\W{0,3}(?:or\b|/))")
_SCORE = re.compile(r"\bscore\W{0,2}[:=][\s\"'*]{0,4}(-?\d{1,9}(?:\.\d{1,9})?)(?: ?(?:/|out of|-|to) ?(\d{1,9}))?")
_TERSE = re.compile(r"(yes|no)[\s,.;:]{1,4}(?:score\W{1,3})?(\d(?:\.\d{1,9})?)(?:/5)?\.?")
_FILTERED = re.compile(r"content[ _-]?(?:filter|policy|management)|ResponsibleAIPolicy|data_?inspection", re.IGNORECASE)
_REFUSED = "(refused by the endpoint's content filter)"
_UNSUPPORTED = re.compile(r"support|unrecogni[sz]ed|unknown|not (?:allowed|permitted)|deprecated|only", re.IGNORECASE)
_TIMEOUT_S = 300
_PATIENCE_S = 600  # How long one request waits out a rate limit.
_LONGEST_PAUSE_S = 30


class Case(NamedTuple):
    """What the judge is shown."""

    question: str
    reference: str
    answer: str


class Verdict(NamedTuple):
    """What the judge says."""

    right: bool
    score: float


def read_verdict(reply: str) -> Verdict | None:
    """The verdict of a reply that holds one yes or no and one score from 0 to 5. Otherwise None."""
    text = final_parts(reply)[0].strip().lower()
    if terse := _TERSE.fullmatch(text):
        rights, scores = {terse[1] == "yes"}, {float(terse[2])}
    else:
        rights = {word in ("yes", "true") for word in _CORRECT.findall(text)}
        marks = list(_SCORE.finditer(text))
        if any(mark[2] and not mark[0].endswith(("/5", "/ 5", "out of 5")) for mark in marks):
            return None  # A range, or another scale.
        scores = {float(mark[1]) for mark in marks}
    if len(rights) == len(scores) == 1 and 0 <= (score := scores.pop()) <= 5:
        return Verdict(rights.pop(), score)
    return None


@dataclass(frozen=True)
class Judge:
    """An LLM at `url`, such as `http://127.0.0.1:8000/v1`. The key, if it needs one, is `OPENAI_API_KEY`.

    `prompt` has the blanks `{question}`, `{reference}` and `{answer}`; other braces are plain text.
    """

    url: str
    model: str
    prompt: str = PROMPT
    workers: int = 8
    max_tokens: int = 256

    def __post_init__(self) -> None:
        if urlsplit(self.url).scheme not in ("http", "https") or not urlsplit(self.url).hostname:
            raise ValueError(f"the judge's URL {self.url!r} must look like http://127.0.0.1:8000/v1")
        if lacking := [name for name in Case._fields if name not in _BLANK.findall(self.prompt)]:
            raise ValueError(f"the judge's prompt lacks the blank {{{lacking[0]}}}")
        if min(self.workers, self.max_tokens) < 1:
            raise ValueError(f"workers ({self.workers}) and max_tokens ({self.max_tokens}) must be at least 1")

    def replies(self, cases: Sequence[Case]) -> list[str]:
        """The judge's reply to each case. Readable ones are cached, so a second run asks only for the rest."""
        openai = require("openai", extra="judge", purpose="The judge")
        cache = DiskCache(cache_home() / "judgements")
        api_key = os.environ.get("OPENAI_API_KEY") or "none"  # The client wants one even where the server does not.
        distinct = list(dict.fromkeys(cases))
        with openai.OpenAI(base_url=self.url, api_key=api_key, timeout=_TIMEOUT_S) as client:
            pool, session = ThreadPoolExecutor(self.workers), _Session(self, client)
            try:
                asked = pool.map(lambda case: self._reply(case, session, cache), distinct)
                replies = dict(zip(distinct, track(asked, "Judging", len(distinct)), strict=True))
            except openai.APIError as error:
                raise ConnectionError(
                    f"{self.url}: the judge {self.model!r} failed: {str(error).rstrip('.'):.300}; "
                    "the verdicts so far are cached, so run this again when it is fixed"
                ) from None
            finally:
                session.stopped.set()
                pool.shutdown(wait=False, cancel_futures=True)
        if "temperature" in session.refused:
            warnings.warn(f"the judge {self.model!r} takes no temperature of 0, so its verdicts may vary", stacklevel=1)
        return [replies[case] for case in cases]

    def _reply(self, case: Case, session: "_Session", cache: DiskCache) -> str:
        question = _BLANK.sub(lambda blank: getattr(case, blank[1]), self.prompt)
        key = digest(self.url.rstrip("/"), self.model, question)
        if (cached := cache.get(key, lambda file: file.read_text(encoding="utf-8"))) is not None:
            return cached
        reply = session.ask(question)
        if read_verdict(reply) is not None:
            cache.put(key, lambda file: file.write_text(reply, encoding="utf-8", errors="replace"))
        return reply


class _Session:
    """The requests of one run, and what they have learnt of the endpoint. Its threads share it."""

    def __init__(self, judge: Judge, client: "OpenAI") -> None:
        self._judge, self._client = judge, client
        self.refused: set[str] = set()  # Parameters that the model does not take.
        self.stopped = threading.Event()

    def ask(self, question: str) -> str:
        """The reply, or why there is none."""
        import openai

        deadline, pause_s = time.monotonic() + _PATIENCE_S, 1.0
        while True:
            limit = "max_completion_tokens" if "max_tokens" in self.refused else "max_tokens"
            options = {limit: self._judge.max_tokens} | ({} if "temperature" in self.refused else {"temperature": 0})
            try:
                return self._complete(question, options)
            except openai.RateLimitError as error:  # The client has tried three times, as far apart as it was told to.
                if error.code == "insufficient_quota" or time.monotonic() > deadline or self.stopped.wait(pause_s):
                    raise
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            except openai.APIStatusError as error:
                if _FILTERED.search(said := str(error.body)):
                    return _REFUSED
                blamed = {name for name in ("max_tokens", "temperature") if name in options and name in said}
                if error.status_code not in (400, 422) or not blamed or not _UNSUPPORTED.search(said):
                    raise
                self.refused |= blamed

    def _complete(self, question: str, options: dict[str, Any]) -> str:
        create = self._client.chat.completions.create
        completion = create(model=self._judge.model, messages=[{"role": "user", "content": question}], **options)
        choices = getattr(completion, "choices", None)  # The client checks no part of what a server sends.
        if not isinstance(choices, list) or not choices or not hasattr(choices[0], "finish_reason"):
            raise ConnectionError(f"{self._judge.url}: did not answer with a chat completion; does the URL lack /v1?")
        if choices[0].finish_reason == "content_filter":
            return _REFUSED
        reply = _text_of(getattr(choices[0].message, "content", None))
        if choices[0].finish_reason == "length" and read_verdict(reply) is None:
            return f"(cut short; raise --judge-tokens) {reply}"
        return reply


def _text_of(content: object) -> str:
    """A message's text, which may come in parts. Other parts, such as the judge's reasoning, are no verdict."""
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    if isinstance(content, dict):
        return _text_of(content.get("text")) if content.get("type", "text") in ("text", "output_text") else ""
    return content if isinstance(content, str) else ""
