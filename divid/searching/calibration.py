"""The weights that turn an encoder's logit and a model's verdict into log-odds. `divid calibrate` fits them."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from divid.storage.files import StrPath, as_path, write_json
from divid.storage.versions import check_version, located

SHIPPED = Path(__file__).with_name("calibrations")

_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A frame's log-odds are `logit` times its logit, plus `verdict` times its verdict, plus `offset`.

    Attributes:
        drop: A frame belongs to an occurrence if its log-odds are at most this far below the best frame's.
        sure: So does any frame from these log-odds on.
        dip: Frames that fall short by no more than this do not part one occurrence into two.
        expected_verdict, verdict_per_logit: What a verdict is taken to be before any is known.
    """

    logit: float = 0.0
    verdict: float = 0.0
    offset: float = 0.0
    drop: float = 3.0
    sure: float = 3.0
    dip: float = 1.0
    expected_verdict: float = 0.0
    verdict_per_logit: float = 0.0


# With nothing fitted, each is taken at its word. SigLIP's own logit assumes one true text among thousands.
_ANY_ENCODER, _ANY_MODEL = Weights(logit=1.0, offset=6.0), Weights(verdict=1.0, drop=1.5, sure=1.0, dip=0.5)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Weights for one model and one encoder: for each alone, and for both. Each is named by its `source_id`s."""

    model_ids: list[str]
    encoder_ids: list[str]
    model: Weights
    encoder: Weights
    both: Weights

    def write(self, path: StrPath, **notes: object) -> None:
        write_json(path, {"version": _VERSION, **notes, **asdict(self)})

    @classmethod
    def read(cls, path: StrPath) -> Self:
        with located(str(path)):
            try:
                stored = json.loads(as_path(path).read_bytes())
                check_version(stored["version"], _VERSION, "calibration")
                weights = {
                    name: Weights(**{key: float(value) for key, value in stored[name].items()})
                    for name in ("model", "encoder", "both")
                }
            except (TypeError, AttributeError):
                raise ValueError("is not a file that divid calibrate wrote") from None
            return cls(model_ids=list(stored["model_ids"]), encoder_ids=list(stored["encoder_ids"]), **weights)


class Calibrations:
    """A user's own file, or else those that ship. Weights serve only the model and the encoder that they fit."""

    def __init__(self, path: StrPath | None = None) -> None:
        self._path = path
        self._known = [Calibration.read(file) for file in (sorted(SHIPPED.glob("*.json")) if path is None else [path])]

    def fits(self, model_id: str) -> bool:
        return any(model_id in one.model_ids for one in self._known)

    def weights(self, model_id: str | None, encoder_id: str | None) -> Weights:
        """For the model, the encoder or both, whichever have an id."""
        of_model = [one for one in self._known if model_id in one.model_ids]
        of_encoder = [one for one in self._known if encoder_id in one.encoder_ids]
        for name, given, own in (("model", model_id, of_model), ("encoder", encoder_id, of_encoder)):
            if self._path is not None and given is not None and not own:
                raise ValueError(f"{self._path}: was fitted for another {name}; run divid calibrate with this one")
        model = of_model[0].model if of_model else _ANY_MODEL
        encoder = of_encoder[0].encoder if of_encoder else _ANY_ENCODER
        if model_id is None or encoder_id is None:
            return encoder if model_id is None else model
        apart = replace(encoder, verdict=model.verdict, offset=encoder.offset + model.offset)  # Log-odds add up.
        return next((one.both for one in of_model if one in of_encoder), apart)
