"""Generating answers on a cache that holds a video."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, TextStreamer

from divid.inference.schema import Schema
from divid.model.context import Evidence
from divid.model.kv_cache import DividCache
from divid.model.loading import Loaded
from divid.model.prompt import Tokens, pad
from divid.model.running import check_finite

MAX_NEW_TOKENS, THINKING_TOKENS = 256, 1024


class Reply(NamedTuple):
    """One sequence's new tokens, and what the layers chose for its last turn."""

    tokens: list[int]  # with the one that stopped it
    truncated: bool  # whether it reached the limit of new tokens
    scores: Tensor  # [frames]
    keyframes: list[list[int]]
    gates: Tensor  # [layers with a router, voters]


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, receive: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._receive, self._held, self._begun = receive, "", False

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """White space waits for what follows it, so that the pieces add up to the stripped answer."""
        text = self._held + text if self._begun else text.lstrip()
        if shown := text.rstrip():
            self._receive(shown)
            self._begun = True
        self._held = text[len(shown) :]


class _Peak:
    """A logits processor that changes nothing. It keeps the greatest logit on its device, to be checked once."""

    def __init__(self) -> None:
        self.value = torch.zeros((), dtype=torch.float32)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.value = torch.maximum(self.value, scores.amax())
        return scores


def generate(
    owner: Loaded,
    cache: DividCache,
    seen: Sequence[int],
    questions: Sequence[str],
    continuations: Sequence[Tokens],
    stream: Callable[[str], object] | None = None,
    **options: Any,
) -> list[Reply]:
    """Answer each continuation of the tokens `seen`, for which `cache` holds one sequence each."""
    if options.get("num_return_sequences", 1) != 1:
        raise ValueError("each question gets one answer; for several, give ask_many the same question several times")
    model, processor, builder = owner.model, owner.processor, owner.processor.builder
    if options.get("max_new_tokens") is None:
        options.pop("max_new_tokens", None)
    new = pad(continuations, [0] * len(continuations), builder.pad_id)
    past = torch.tensor(seen).expand(len(continuations), -1)
    before = {"input_ids": past, "attention_mask": torch.ones_like(past), "voter_mask": torch.zeros_like(past)}
    inputs = {name: torch.cat([old, new[name]], dim=1) for name, old in before.items()}
    if model.device.type != "meta":  # The masks stay on the host, which reads them.
        inputs["input_ids"] = inputs["input_ids"].to(model.device)
    given = options.pop("generation_config", None) or GenerationConfig()
    options = {name: value for name, value in given.to_diff_dict().items() if name != "transformers_version"} | options
    options = {"do_sample": False, "pad_token_id": builder.pad_id, **options, "return_dict_in_generate": False}
    thinks = "max_new_tokens" not in options and any(map(builder.invites_thinking, questions))
    most = options.setdefault("max_new_tokens", THINKING_TOKENS if thinks else MAX_NEW_TOKENS)
    if options.get("stop_strings"):
        options.setdefault("tokenizer", processor.tokenizer)
    options.setdefault("eos_token_id", model.generation_config.eos_token_id or builder.stop_id)
    if stream is not None:
        options["streamer"] = _Streamer(processor.tokenizer, stream)
    evidence, peak = Evidence(), _Peak()
    obeying = [] if (schema := options.pop("schema", None)) is None else [Schema(schema, owner)]
    options["logits_processor"] = LogitsProcessorList([peak, *obeying, *(options.get("logits_processor") or ())])
    output = model.generate(**inputs, cache=cache, evidence=evidence, **options)
    check_finite(peak.value)

    stops = set(torch.tensor(options["eos_token_id"]).view(-1).tolist())
    replies = []
    for tokens, chosen in zip(
        output[:, inputs["input_ids"].shape[1] :].tolist(), choices(evidence, len(output)), strict=True
    ):
        stop = next((index + 1 for index, token in enumerate(tokens) if token in stops), None)
        ended = stop is not None or len(tokens) < most or tokens[-1] == options["pad_token_id"]  # or by a stop string
        replies.append(Reply(tokens[:stop], not ended, *chosen))
    return replies


def choices(evidence: Evidence, sequences: int) -> list[tuple[Tensor, list[list[int]], Tensor]]:
    """The last three fields of each sequence's `Reply`."""
    beams = (1 + max(evidence.sequences)) // sequences
    last_turn = {sequence // beams: turn for turn, sequence in enumerate(evidence.sequences)}
    chosen = (evidence.scores, evidence.keyframes, evidence.spatial_gates)
    scores, keyframes, gates = (_to_host(values, len(evidence.sequences)) for values in chosen)
    scores = [own.cpu() for own in evidence.chances] or [own.mean(0) for own in scores]
    return [(scores[turn], keyframes[turn].tolist(), gates[turn]) for _, turn in sorted(last_turn.items())]


def check_options(options: Iterable[str]) -> None:
    """Refuse what `generate` would, for a call that turns out to generate nothing."""
    known = {*GenerationConfig().to_dict(), *inspect.signature(GenerationMixin.generate).parameters, "batch_size"}
    if unknown := sorted(set(options) - known):
        raise ValueError(f"{unknown[0]!r} is not an option of generate")


def _to_host(values: dict[int, list[Tensor]], turns: int) -> list[Tensor]:
    """Each turn's [layers, ...], in one copy. They are empty for a model that has no spatial branch."""
    if not values:
        return [torch.empty(0, 0)] * turns
    first = next(iter(values.values()))
    parts = [part.to(first[0].device) for layer in values.values() for part in layer]
    return list(torch.cat(parts).cpu().view(len(values), -1).split([len(part) for part in first], dim=1))
