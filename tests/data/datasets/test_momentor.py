"""Moment-10M, in the layout that its authors' convert_data.py reads, and the recipes of Table 8 that train on it."""

from pathlib import Path

import pytest

from divid.data.datasets.catalogue import read_dataset
from divid.data.datasets.momentor import momentor_captions
from divid.data.text_files import stop
from divid.recipes.reading import find_file, read_recipe
from tests.data.command import run
from tests.data.rows import write_rows
from tests.evaluation.runs import stand_in


def dialogue(conversations, **variables):
    return {"id": "v", "variables": variables, "conversations": conversations, "clip_similarity": 0.01}


CAPTION = dialogue([{"User": "Tell me of {moment}.", "Assistant": "{content}"}], moment=[1, 4.5], content="A {moment}.")
VIDEO = {
    "segment_caption_data": [CAPTION],
    "comp_ret_data": [
        dialogue(
            {"User": "After {SOURCE_CLIP}, when is {content}?", "Assistant": "{moment}."},
            SOURCE_CLIP=[0, 1.26],
            moment=[[2, 3], [5, 6]],
            content="it wet",
        )
    ],
    "instance_qa_data": [
        dialogue(
            [{"User": "{click_position} Is it a {instance_class}?", "Assistant": "Yes."}] * 2,
            click_position=[3.0, [0.254, 0.5]],
            instance_class="dog",
        )
    ],
}


def test_captions_are_captioning_and_the_rest_are_chats(tmp_path):
    caption, found, clicked = read_dataset("momentor", write_rows(tmp_path / "Moment-10M_1.json", {"v": VIDEO}))
    assert (caption.video, caption.caption, caption.spans) == ("v.mp4", "A {moment}.", ((1, 4.5),))
    assert [message.content for message in found.messages] == [
        "After 0.0 to 1.3 seconds, when is it wet?",
        "2.0 to 3.0 seconds and 5.0 to 6.0 seconds.",
    ]
    assert [message.content for message in clicked.messages] == ["[3.0 seconds, <0.25, 0.50>] Is it a dog?", "Yes."] * 2
    assert (clicked.id, clicked.type) == ("v_instance_qa_data_0", "instance_qa")


def test_a_bad_dialogue_is_named_and_costs_only_itself(tmp_path):
    video = {"segment_caption_data": [CAPTION | {"variables": {"moment": [1, 2]}}, CAPTION]}
    errors, path = [], write_rows(tmp_path / "Moment-10M_0.json", {"v": video})
    assert [one.id for one in read_dataset("momentor", path, on_error=errors.append)] == ["v_segment_caption_data_1"]
    assert list(map(str, errors)) == [f"{path}:1: v_segment_caption_data_0: the key 'content' is missing"]


def test_a_set_number_of_captions_is_drawn_from_both_parts(tmp_path):
    for part in "01":
        write_rows(tmp_path / f"Moment-10M_{part}.json", {f"{part}-{n}": VIDEO for n in range(100)})
    drawn = [fields for _, fields in momentor_captions(tmp_path, stop, 120)]
    assert len({fields["id"] for fields in drawn if "caption" in fields}) == len(drawn) == 120
    assert 50 <= sum(fields["id"].startswith("0-") for fields in drawn) <= 70
    assert drawn == [fields for _, fields in momentor_captions(tmp_path, stop, 120)]


def test_each_row_of_table_8_differs_from_stage_2_only_in_what_replaces_tempgcap():
    from divid.training.recipe import DividRecipe

    def values(name):
        recipe = read_recipe(find_file(name, ".yaml"), DividRecipe).model_dump(exclude={"data": {"max_bad_samples"}})
        sources = recipe["data"].pop("train")
        return recipe.pop("output"), [source["file"] for source in sources[:-5]], (recipe, sources[-5:])

    rows = {"momentor_1m": ["momentor_1m"], "momentor": ["momentor_0", "momentor_1"], "tempgcap": ["tempgcap/samples"]}
    for name, files in rows.items():
        own = [f"data/{file}.jsonl" for file in files]
        assert values(f"table8/{name}") == (f"runs/table8/{name}", own, values("stage2_1.5b")[2])
    with pytest.raises(FileNotFoundError, match="did you mean 'momentor_1m'"):
        values("table8/momentor-1m")


@pytest.mark.parametrize(("name", "own_samples"), [("momentor_1m", 2), ("momentor", 6), ("tempgcap", 1)])
def test_each_row_of_table_8_trains_from_the_converted_files(tmp_path, monkeypatch, capsys, name, own_samples):
    from divid.training import train
    from tests import tiny

    monkeypatch.chdir(tmp_path)
    for part in "01":
        write_rows(Path(f"Moment-10M_{part}.json"), {stand_in(Path(f"{part}.mp4")).stem: VIDEO})
    for split, out in {"part_0": "0", "part_1": "1", "captions_1m": "1m"}.items():
        options = ["--split", split, "--videos", ".", "--out", f"data/momentor_{out}.jsonl"]
        assert run(capsys, "data", "convert", "momentor", ".", *options).status == 0
    Path("data/tempgcap").mkdir()
    row = {"video": str(tmp_path / "0.mp4"), "question": "Why?", "answer": "Rain.", "spans": [[1, 2]]}
    for file in ("tempgcap/samples", "didemo", "activitynet_captions", "llava_video", "deve_qa"):
        write_rows(Path(f"data/{file}.jsonl"), row)
    tiny.save(tmp_path / "runs/stage1_1.5b")
    small = ["model={keyframe_grid: 4, num_frames: 2, num_keyframes: 1}", "train.precision=fp32"]
    small += ["train={deepspeed: null, global_batch: 1, workers: 0, device: cpu, report_to: []}"]
    assert train(f"table8/{name}", small)["step"] == own_samples + 3 + 3 + 1 + 1 + 1
