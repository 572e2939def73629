"""Fonts for the letters that matplotlib's own lack, such as Chinese ones."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def add_fonts(drawn: Figure, path: Path) -> None:
    """Let the figure's texts fall back on installed fonts that have their letters. Warn of those that none has."""
    texts = drawn.findobj(Text)
    usual = FT2Font(font_manager.findfont(font_manager.FontProperties()))
    letters = {letter for text in texts for letter in text.get_text() if letter.isprintable()}
    lacking = letters - _drawn_by(usual, letters)
    if not lacking:
        return
    families = list(rcParams["font.family"])

    def rank(font: FT2Font) -> tuple[int, bool, bool]:  # One font for all, if there is one, and as plain as may be.
        return (
            -len(_drawn_by(font, lacking)),
            font.style_name not in ("Regular", "Book"),
            "Sans" not in font.family_name,
        )

    for font in sorted(_installed(), key=rank):
        if found := _drawn_by(font, lacking):
            if all(entry.fname != font.fname for entry in font_manager.fontManager.ttflist):
                font_manager.fontManager.addfont(str(font.fname))
            families.append(font.family_name)
            lacking -= found
    for text in texts:
        text.set_fontfamily(families)
    if lacking and path.suffix.lower() != ".svg":  # There the letters stay text, for the viewer's fonts.
        warnings.warn(
            f"{path}: no installed font has {''.join(sorted(lacking)):.12}, so boxes stand for them; install Noto Sans"
            " CJK for Chinese, Japanese and Korean (Debian, Ubuntu: apt install fonts-noto-cjk; other scripts:"
            " fonts-noto-core), put a font in ~/.local/share/fonts, or save the plot as .svg",
            stacklevel=1,
        )


def _drawn_by(font: FT2Font, letters: set[str]) -> set[str]:
    return {letter for letter in letters if font.get_char_index(ord(letter))}


def _installed() -> Iterator[FT2Font]:
    """Asked of the system, because matplotlib's own list misses a font that was installed after its first run."""
    for file in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # FreeType cannot read it.
            if (font := FT2Font(file)).scalable and "lastresort" not in font.family_name.lower().replace(" ", ""):
                yield font
