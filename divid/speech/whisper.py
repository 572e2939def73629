"""Speech to timed text, with Whisper through transformers."""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from divid.hub.checkpoints import load_weights, model_type, quiet_transformers
from divid.hub.errors import ModelError
from divid.hub.identity import checkpoint_id
from divid.hub.revisions import revision_of
from divid.ops import int8
from divid.speech.int8_whisper import quantise
from divid.speech.transcript import Cue
from divid.storage.files import StrPath

DEFAULT_SPEECH_MODEL = "openai/whisper-small"
RATE = 16_000

_WINDOW, _CUT_WITHIN, _STEP = 30 * RATE, 6 * RATE, RATE // 10  # in samples
_SILENT, _ABOVE_THE_NOISE = 1e-3, 1.5  # A root mean square of -60 dB, and a multiple of that of the quietest steps.
_MARGIN = 3  # Steps that are kept before a sound, and after it.
# Whisper's own probability that nobody speaks. Between the two, only a long text that it is sure of counts.
_SPEECH, _NO_SPEECH = 0.15, 0.6
_SURE_LANGUAGE = 0.4  # The same holds where no language is so likely.
_SURE, _FEWEST_DOUBTED_WORDS = -0.6, 6  # The first is a mean log-probability.
_LONGEST_WORD_S, _PAUSE_S, _STRAY_S, _LONGEST_CUE_S = 0.8, 0.7, 2.0, 6.0
_SENTENCE_END = r"[.?!\u3002]$"


def windows(pieces: Iterable[np.ndarray]) -> Iterator[tuple[float, np.ndarray]]:
    """Sound in the stretches that Whisper takes, each with its start. Silence and steady noise are left out."""
    held, length, first = list[np.ndarray](), 0, 0
    for piece in chain(pieces, [None]):
        if piece is not None:
            held.append(piece)
            length += len(piece)
        while length >= 2 * _WINDOW or (piece is None and length):
            samples = np.concatenate(held)
            stop, is_heard = _next_stretch(samples)
            if is_heard:
                yield first / RATE, samples[:stop]
            held, length, first = [samples[stop:]], max(length - stop, 0), first + stop


def _next_stretch(samples: np.ndarray) -> tuple[int, bool]:
    """How many samples go together, and whether anything stands out in them. Such a stretch ends at a lull."""
    levels = np.resize(samples, (-(-len(samples) // _STEP), _STEP)).std(1)
    loud = np.flatnonzero(levels > max(_SILENT, _ABOVE_THE_NOISE * np.quantile(levels, 0.1)))
    if not len(loud) or loud[0] > _MARGIN:
        return int(loud[0] - _MARGIN if len(loud) else len(levels)) * _STEP, False
    stop, lull = _WINDOW // _STEP, (_WINDOW - _CUT_WITHIN) // _STEP
    if len(levels) > stop:
        stop = lull + int(np.convolve(levels[lull - 1 : stop + 1], np.ones(3), "valid").argmin())
    return min(stop, int(loud[loud < stop][-1]) + 1 + _MARGIN) * _STEP, True


class Whisper:
    """Nothing is fetched or loaded until there is a sound to hear."""

    def __init__(self, name: StrPath | None, device: torch.device) -> None:
        self.name, self._device = os.fspath(DEFAULT_SPEECH_MODEL if name is None else name), device
        self._lock = threading.Lock()

    @property
    def identity(self) -> list[object]:
        """All that decides its words. A hub id is not looked up, so a cached transcript needs no network."""
        model = checkpoint_id(self.name) if Path(self.name).is_dir() else [self.name, revision_of(self.name)]
        return [model, self._device.type]

    @torch.inference_mode()
    def transcribe(self, start: float, samples: np.ndarray) -> list[Cue]:
        """One of `windows`. Whisper makes words up for noise and music, so what it doubts is dropped."""
        with self._lock:
            model, extractor, tokenizer = self._parts
            inputs = extractor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
            encoded = model.model.encoder(inputs.input_features.to(self._device, model.dtype))
            config = model.generation_config
            opening = torch.tensor([[config.decoder_start_token_id]], device=self._device)
            chances = model(encoder_outputs=encoded, decoder_input_ids=opening).logits[0, 0].float().softmax(0)
            if (silence := chances[config.no_timestamps_token_id - 1]) > _NO_SPEECH:  # That is <|nospeech|>.
                return []
            languages = getattr(config, "lang_to_id", None) if getattr(config, "is_multilingual", False) else None
            options = {"language": max(languages, key=lambda name: chances[languages[name]])} if languages else {}
            doubts = silence > _SPEECH or (languages and chances[languages[options["language"]]] < _SURE_LANGUAGE)
            with quiet_transformers():
                output = model.generate(
                    encoder_outputs=encoded,
                    attention_mask=inputs.attention_mask,
                    return_token_timestamps=True,
                    return_dict_in_generate=True,
                    output_scores=True,
                    stopping_criteria=transformers.StoppingCriteriaList([_is_stuck]),
                    **options,
                )
            words = list(_words(tokenizer, output["sequences"][0].tolist(), output["token_timestamps"][0].tolist()))
        sureness = torch.cat(output["scores"]).float().log_softmax(1).amax(1).mean()
        is_short, is_stuck = len({word for word, _ in words}) < _FEWEST_DOUBTED_WORDS, _is_stuck(output["sequences"])
        if doubts and (sureness < _SURE or is_short or is_stuck):
            return []
        cues = _cues(_without_strays(words))
        if is_stuck:  # What it has repeated counts once.
            cues = [cue for at, cue in enumerate(cues) if cue.text not in [other.text for other in cues[:at]]]
        return [Cue(round(start + a, 2), round(start + b, 2), text.strip()) for a, b, text in cues]

    @cached_property
    def _parts(self) -> tuple[Any, Any, Any]:
        try:
            kind = model_type(self.name)
        except FileNotFoundError as error:
            raise FileNotFoundError(str(error).replace("model (--model", "speech model (--speech-model")) from None
        if kind != "whisper":
            raise ModelError(f"{self.name}: a {kind!r} model cannot transcribe; give a Whisper")
        dtype, revision = torch.float16 if self._device.type == "cuda" else torch.float32, revision_of(self.name)
        with torch.inference_mode(False):
            model = load_weights(transformers.WhisperForConditionalGeneration, self.name, dtype=dtype)[0]
            model.to(self._device).eval()
        if self._device.type == "cpu" and not int8.misfit():
            quantise(model)
        with quiet_transformers():
            extractor = transformers.WhisperFeatureExtractor.from_pretrained(self.name, revision=revision)
            return model, extractor, transformers.AutoTokenizer.from_pretrained(self.name, revision=revision)


def _is_stuck(input_ids: Tensor, *scores: object, **others: object) -> Tensor:
    """Whisper may repeat a syllable or a phrase until its context is full."""
    return torch.tensor([input_ids.shape[1] > 48 and len(input_ids[0, -48:].unique()) <= 12], device=input_ids.device)


def _words(tokenizer: Any, tokens: list[int], ends: list[float]) -> Iterator[tuple[str, float]]:
    """Each word with the time at which it ends. Punctuation joins the word before, as its time means nothing."""
    word, end, held = "", 0.0, list[int]()
    for token, time in zip(tokens, ends, strict=True):
        if token >= tokenizer.eos_token_id:  # All special tokens come from there on.
            continue
        held.append(token)
        if (piece := tokenizer.decode(held, clean_up_tokenization_spaces=False)).endswith("\ufffd") and len(held) < 4:
            continue  # A letter may take several tokens.
        held = []
        if (spoken := any(map(str.isalnum, piece))) and word and (piece[0] == " " or not word[-1].isalnum()):
            yield word, end
            word = ""
        word, end = word + piece, time if spoken else end
    if any(map(str.isalnum, word)):
        yield word, end


def _without_strays(words: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """Next to a long pause, a sentence's first or last word is often placed on the far side. This brings it back."""
    ends = [end for _, end in words]
    closes = [True, *(re.search(_SENTENCE_END, word) is not None for word, _ in words[:-1]), True]  # before each word
    for at in (at for at in range(1, len(words)) if not closes[at] and ends[at] - ends[at - 1] > _STRAY_S):
        if closes[at - 1]:
            ends[at - 1] = ends[at] - _LONGEST_WORD_S / 2
        elif closes[at + 1]:
            ends[at] = ends[at - 1] + _LONGEST_WORD_S / 2
    return [(word, end) for (word, _), end in zip(words, ends, strict=True)]


def _cues(words: list[tuple[str, float]]) -> list[Cue]:
    """A cue ends with its sentence, at a pause, or when it has grown long."""
    cues = list[Cue]()
    for word, end in words:
        last, start = cues[-1] if cues else Cue(0, 0, "."), end - _LONGEST_WORD_S
        ended = re.search(_SENTENCE_END, last.text) or start - last.end > _PAUSE_S or end - last.start > _LONGEST_CUE_S
        if not cues or (ended and (word[0] == " " or not word[0].isascii())):
            cues.append(Cue(max(start, last.end), max(end, last.end + 0.1), word))
        else:
            cues[-1] = Cue(last.start, max(end, last.end), last.text + word)
    return cues
