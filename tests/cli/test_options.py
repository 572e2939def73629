import pytest
import typer
from PIL import Image

from divid.cli.app import app
from tests.data.command import run


def single_options(words, command):
    for name, child in getattr(command, "commands", {}).items():
        yield from single_options([*words, name], child)
    for option in command.params if words else ():
        if option.opts[0].startswith("--") and not option.multiple and (option.secondary_opts or not option.is_flag):
            first, second = option.opts[0], (option.secondary_opts or option.opts)[0]
            yield [*words, *([first, second] if option.is_flag else [first, "1", f"{second}=2"])]


def test_no_command_drops_an_option_that_is_given_twice(capsys):
    lines = list(single_options([], typer.main.get_command(app)))
    assert ["data", "convert", "--out", "1", "--out=2"] in lines
    for words in lines:
        result = run(capsys, *words)
        assert (result.status, "is given 2 times" in result.err) == (2, True), words


def test_a_setting_that_is_given_twice_is_refused(capsys):
    result = run(capsys, "ask", "v.mp4", "Who?", "--set", "num_keyframes=2", "--set", "num_keyframes=4")
    assert "--set num_keyframes is given twice, as 2 and as 4" in result.err


@pytest.mark.parametrize(("source", "plot"), [("1.png", "1.png"), (".", "1.png"), (".", "evidence.png")])
def test_a_plot_does_not_spoil_the_pictures_that_it_is_about(capsys, tmp_path, source, plot):
    Image.new("RGB", (8, 8)).save(tmp_path / "1.png")
    result = run(capsys, "ask", tmp_path / source, "Who?", "--plot", tmp_path / plot)
    assert (result.status, "write to another" in result.err) == (2, True)
