"""What a budget leaves each rival, and what a rival cannot be asked to do."""

from collections.abc import Sequence

from divid.model.config import DividConfig
from divid.model.rows.batch import Piece

_USUAL = 1 / 4  # AIM's authors' share, and that of Divid's temporal branch in the paper.


def share(config: DividConfig) -> float:
    return _USUAL if config.budget is None else config.budget


def frames_kept(config: DividConfig, pictures_a_frame: int = 1) -> int:
    """How many frames reach the language model, at most."""
    frames = -(-config.num_frames // pictures_a_frame)
    return max(round(share(config) * frames), 1) if config.framework == "aks" else frames


def rows_kept(config: DividConfig) -> int:
    """How many rows a frame in full has when it enters the language model."""
    rows = config.keyframe_grid**2
    return max(round(share(config) * rows), 1) if config.framework in ("tome", "aim") else rows


def check_use(config: DividConfig, pieces: Sequence[Piece], pictures_a_frame: int, *, learning: bool) -> None:
    """Refuse to train a method that has no training, and to run AKS on frames that nobody chose."""
    if learning and config.framework in ("aks", "aim"):
        raise ValueError(
            f"framework {config.framework!r} is a method for inference, and its paper does not train it; "
            f"train with framework 'full', then load the result with framework {config.framework!r}"
        )
    if config.framework == "aks":
        most, given = frames_kept(config, pictures_a_frame), max(len(piece.frames) for piece in pieces)
        if given > most:
            raise ValueError(
                f"framework 'aks' runs on the {most} frames that it chooses for a question, and was given {given}; "
                "ask through divid.load(...).open(video), or give it only so many"
            )
