"""Letters that matplotlib's own font lacks."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import Image

from divid.plots.evidence import _lines
from divid.plots.figure import figure


def solid_font(path, letter):
    """A font whose one letter is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for corner in (0, 1000), (1000, 1000), (1000, 0):
        pen.lineTo(corner)
    pen.closePath()
    font = FontBuilder(1000)
    font.setupGlyphOrder([".notdef", "solid"])
    font.setupCharacterMap({ord(letter): "solid"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "solid": pen.glyph()})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "solid": (1000, 0)})
    font.setupHorizontalHeader(ascent=1000, descent=0)
    font.setupNameTable({"familyName": "Solid", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


def draw(path):
    with figure(path, 2, 2) as whole:
        axes = whole.subplots()
        axes.set_xticks([0.5], ["门"], fontsize=36)
    return path


def test_a_letter_is_drawn_in_an_installed_font_or_else_the_user_is_told_which_to_install(
    tmp_path, monkeypatch, recwarn
):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    assert "门" in draw(tmp_path / "text.svg").read_text(encoding="utf-8")
    draw(tmp_path / "box.png")
    (warning,) = recwarn
    assert "no installed font has 门" in str(warning.message) and "fonts-noto-cjk" in str(warning.message)

    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [solid_font(tmp_path / "solid.ttf", "门")])
    ink = np.asarray(Image.open(draw(tmp_path / "letter.png")).convert("L")) < 9
    assert np.lib.stride_tricks.sliding_window_view(ink, (50, 50)).all(axis=(2, 3)).any()
    assert len(recwarn) == 1


@pytest.mark.parametrize(("text", "first"), [("门" * 200, "门" * 60), ("door " * 99, "door " * 23 + "door")])
def test_a_long_title_is_cut_to_the_figures_width(text, first):
    assert _lines(text, 1) == f"{first} ..."
