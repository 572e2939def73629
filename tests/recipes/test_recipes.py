import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from divid.recipes.reading import read_recipe
from divid.recipes.schema import Recipe, Section
from divid.recipes.yaml_files import recipe_text


class Source(Section):
    file: str
    repeat: int = 1


class Train(Section):
    learning_rate: float = 1.0
    steps: int | None = None
    shuffle: bool = True


class Example(Recipe):
    output: str
    train: Train = Train()
    sources: tuple[Source, ...] = ()
    free: Any = None


TEXT = """\
# Café
output: runs/a
train:
  learning_rate: 1e-3
  steps: 1_000
sources:
  - file: a.jsonl
  - {file: b.jsonl, repeat: 3}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides, encoding="utf-8"):
        (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
        return read_recipe(tmp_path / "r.yaml", Example, overrides)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\n\n"])
def test_a_recipe_reads_the_same_however_it_was_saved(read, encoding, line_end):
    recipe = read(TEXT.replace("\n", line_end).replace("1_000", '"1000"'), encoding=encoding)
    assert (recipe.train.learning_rate, recipe.train.steps, recipe.sources[1].repeat) == (0.001, 1000, 3)


def test_scalars_mean_what_they_look_like(read):
    recipe = read("output: no\ntrain: {shuffle: no, steps: 010}\nfree: [1e-3, 010, 1:05, 2024-01-01, ~, True, '7', 7]")
    assert (recipe.output, recipe.train.shuffle, recipe.train.steps) == ("no", False, 10)
    assert recipe.free == [0.001, "010", "1:05", "2024-01-01", None, True, "7", 7]


def test_overrides_reach_sections_and_lists_and_are_remembered(read, tmp_path):
    recipe = read(TEXT, "train.steps=", "sources.1.repeat=2", "output=a=b", "train={shuffle: false}", "free.a.b=[1]")
    assert recipe.train == Train(learning_rate=0.001, steps=None, shuffle=False)
    assert (recipe.output, recipe.sources[1].repeat, recipe.free) == ("a=b", 2, {"a": {"b": [1]}})
    assert recipe.where("sources.1.repeat") == "override 'sources.1.repeat=2'"
    assert recipe.where("train.learning_rate") == f"{tmp_path}/r.yaml:4"
    assert recipe.where("sources.0.repeat") == f"{tmp_path}/r.yaml:7"


def test_a_base_is_merged_and_its_errors_name_its_own_line(read, tmp_path):
    (tmp_path / "base.yaml").write_text(TEXT)
    recipe = read("base: base.yaml\ntrain: {steps: 5}\nsources: []")
    assert (recipe.output, recipe.train, recipe.sources) == ("runs/a", Train(learning_rate=0.001, steps=5), ())
    (tmp_path / "base.yaml").write_text(TEXT.replace("steps", "step"))
    with pytest.raises(ValueError, match=r"base.yaml:5: unknown key 'train.step'"):
        read("base: base.yaml\ntrain: {shuffle: false}")


def test_anchors_and_merge_keys_work(read):
    recipe = read("output: a\nsources:\n- &one {file: a, repeat: 2}\n- {<<: *one, file: b}")
    assert recipe.sources[1] == Source(file="b", repeat=2)


def test_an_override_leaves_an_aliased_twin_alone_and_may_change_a_values_type(read):
    recipe = read("output: '${'\nsources: [&one {file: a}, *one]\nfree: [1]", "sources.1.file=???", "free={a: 1}")
    assert (recipe.output, recipe.sources, recipe.free) == ("${", (Source(file="a"), Source(file="???")), {"a": 1})


def test_the_written_recipe_reads_back(read):
    recipe = read(TEXT, "output='1e3'", "train.learning_rate=2e-7", "free=['null', 'True', '1_0']")
    assert read(recipe_text(recipe)).model_dump() == recipe.model_dump()


BOMB = "free:\n- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("learning_rate", "lerning_rate"), r":4: .*did you mean 'train.learning_rate'\?"),
        (TEXT.replace("repeat", "repaet"), r":8: .*did you mean 'sources.1.repeat'\?"),
        (TEXT.replace("output", "ouptut"), r":2: .*did you mean 'output'\?"),
        (TEXT + "steps: 3", r":9: .*did you mean 'train.steps'\?"),
        (TEXT + "zebra: 3", ":9: .*the keys here are version, output, train"),
        (TEXT + "output: b", ":9: the key 'output' comes twice"),
        (TEXT + "version: 2\nnew_key: 1", ":9: a recipe of version 2 needs a newer Divid"),
        (TEXT.replace("1e-3", "fast"), ":4: train.learning_rate is 'fast'"),
        (TEXT.replace("1e-3", "nan"), ":4: .*finite"),
        (TEXT.replace("1e-3", "true"), ":4: train.learning_rate: .*a number"),
        (TEXT.replace("file: a.jsonl", "repeat: 2"), ":7: sources.0.file is missing"),
        (TEXT.replace("  steps", "\tsteps"), ":5: not valid YAML: a tab"),
        (TEXT + "free: !!python/object/apply:os.getcwd []", ":9: a recipe takes no tags"),
        (TEXT + "free: \x07", ":9: .*control character"),
        (TEXT.replace("output: ", "output:\xa0"), ":2: a no-break space"),
        (TEXT + "base: r.yaml", "a base of itself"),
        (TEXT + "base: gone.yaml", ":9: base 'gone.yaml' is not a file"),
        ("", ":1: .*is empty"),
        ("- a", ":1: a recipe is lines of"),
        ("free: " + "[" * 1000, "nested deeper than the limit"),
        ("free: &a [*a]", "over the limit"),
        (BOMB, "over the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_recipe_names_its_line_and_cause(read, text, message):
    with pytest.raises(ValueError, match=rf"r\.yaml.*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "write it as key=value"),
        ("train.stepz=1", "did you mean 'train.steps'"),
        ("sources.2.file=c", "a list of 2, counted from 0"),
        ("output.x=1", "output has no 'x'"),
        ("free=[1", "not valid YAML"),
    ],
)
def test_a_bad_override_is_named(read, override, message):
    with pytest.raises(ValueError, match=f"^override '{override[:4]}.*{message}"):
        read(TEXT, override)


def test_recipes_need_no_torch():
    code = "import sys, divid.recipes; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("skip_bad", "budget"), [("true", None), ("false", 3)])
def test_the_recipe_in_a_run_of_release_0_1_opens_without_its_skip_bad(skip_bad, budget):
    from divid.training.recipe import DividRecipe

    stored = Path(__file__).parents[1] / "stability/formats/v1/run/recipe.yaml"
    recipe = read_recipe(stored, DividRecipe, [f"data={{skip_bad: {skip_bad}, max_bad_samples: 3}}"])
    assert recipe.data.max_bad_samples == budget
    assert "skip_bad" not in recipe_text(recipe)
