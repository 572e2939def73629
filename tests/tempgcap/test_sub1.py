import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import divid
from divid.data import Prompts, to_messages
from divid.tempgcap.candidates import FilterLog, Window
from divid.tempgcap.models import specify
from divid.tempgcap.networks import load_captioner
from divid.tempgcap.recipe import JUDGE_PROMPT, Sub1
from divid.tempgcap.sub1 import _caption, _cut, apply_rules
from divid.video.write import write_video
from tests import tiny
from tests.model import qwen
from tests.tempgcap.inputs import Built, candidate, film, source
from tests.video.clips import encode, numbers, steady


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("word " * 200, []),
        ("word " * 201, ["long_caption"]),
        ("A man runs. The scene changes. It cuts to a dog, and he cuts tomatoes and shortcuts to town.", []),
        ("The Scene\nchanges. It cuts to a dog. The view shifts to a cat.", ["shot_changes"]),
        ("The scene transitions to a new scene. Then it cuts to another shot.", []),
    ],
)
def test_rules(caption, expected):
    kept = apply_rules([candidate(caption=caption)], Sub1(), log := FilterLog())
    assert [row["filter"] for row in log.dropped] == expected
    assert len(kept) == (not expected)


def test_the_judge_drops_scores_above_three_and_keeps_three(tmp_path, models):
    network, tokenizer = AutoModelForCausalLM.from_pretrained(models["judge"]), tiny.tokenizer()

    def last_row(caption):
        """One caption at a time, with no padding."""
        text = f"<|im_start|>user\n{JUDGE_PROMPT.format(caption=caption)}<|im_end|>\n<|im_start|>assistant\nScore: "
        return network.model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0, -1]

    captions = [f"Caption {letter * 9 * number}" for number, letter in enumerate("abcdefghij")]
    with torch.no_grad():  # A head that says 3 on one side of the mean row, and 4 on the other.
        hidden = torch.stack([last_row(caption) for caption in captions])
        mean, direction = hidden.mean(0), hidden[0] - hidden[1]
        direction -= mean * (direction @ mean) / (mean @ mean)
        network.lm_head.weight.zero_()[tokenizer.convert_tokens_to_ids(["3", "4"])] = torch.stack(
            [direction, -direction]
        )
    scores = {str(index): 3 if row @ direction > 0 else 4 for index, row in enumerate(hidden)}
    assert set(scores.values()) == {3, 4}
    models = {"judge": shutil.copytree(models["judge"], str(tmp_path / "judge"))}
    network.save_pretrained(models["judge"])
    rows = [{"video": "v.mp4", "spans": [0, 1], "caption": caption} for caption in captions]
    film(tmp_path / "v.mp4", [0] * 20)

    assert not Built(tmp_path, models=models, sub1={"sources": source(tmp_path, rows)}).dropped
    built = Built(tmp_path, models=models, sub1={"sources": source(tmp_path, rows), "filter_given_captions": True})

    assert built.dropped == {key: "static_caption" for key, value in scores.items() if value > 3}
    assert {key: each.meta["static_score"] for key, each in built.kept.items()} == {
        key: value for key, value in scores.items() if value <= 3
    }


def test_the_captioner_sees_only_the_span(tmp_path):
    encode(tmp_path / "v.mp4", steady(100))
    clip = _cut(str(tmp_path / "v.mp4"), 1.0, 3.0, 4, None)
    assert numbers(clip.frames).tolist() == [31, 43, 56, 68]
    assert (clip.times.tolist(), clip.duration) == ([0.25, 0.75, 1.25, 1.75], 2.0)


def test_hacs_segments_get_the_captioners_words_and_the_detailed_prompt(tmp_path, models):
    film(tmp_path / "v_abcdefghijk.mp4", range(80))
    segments = [{"label": "Dodgeball", "segment": [start, start + 1]} for start in range(8)]
    entry = {"subset": "training", "duration": "20.0", "annotations": segments}
    (tmp_path / "hacs.json").write_text(json.dumps({"database": {"abcdefghijk": entry}}))
    hacs = {"name": "HACS", "format": "hacs", "annotations": str(tmp_path / "hacs.json")}
    settings = {"sources": hacs, "frames": 2, "max_new_tokens": 6, "max_static_score": 5}

    built = Built(tmp_path, models=models, sub1=settings)

    model = divid.load(models["captioner"], dtype="float32")
    for start in range(8):
        clip = _cut(str(tmp_path / "v_abcdefghijk.mp4"), start, start + 1, 2, (16, 16))
        answer, key = model.open(clip).ask("Describe the video in detail.", max_new_tokens=6), f"abcdefghijk_0#{start}"
        if answer.truncated:
            assert built.dropped[key] == "long_caption"
        else:
            asked, reply = (message["content"] for message in to_messages(built.kept[key], Prompts()))
            assert asked == f"Describe what happens from {start}.0 to {start + 1}.0 seconds in detail."
            assert (reply, built.kept[key].meta["label"]) == (answer.text, "Dodgeball")
    assert 0 < len(built.dropped) < 8


def test_a_captioner_that_says_nothing_makes_no_sample(tmp_path, models):
    folder = shutil.copytree(models["captioner"], tmp_path / "mute")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [*range(3, tiny.VOCABULARY)]}))
    rows = [{"video": film(tmp_path / "v.mp4", [0] * 20), "spans": [0, 1], "caption": "c"}]
    sources = [source(tmp_path, rows, "given"), source(tmp_path, rows, "written", recaption=True)]
    built = Built(tmp_path, models=models | {"captioner": str(folder)}, sub1={"sources": sources, "max_new_tokens": 2})
    assert [(row["source"], row["filter"]) for row in built.rows] == [("written", "empty_caption")]


def test_a_captioner_that_keeps_the_aspect_sees_the_video_as_when_it_is_asked(tmp_path):
    qwen.save("qwen3_vl", tmp_path / "qwen")
    write_video(video := str(tmp_path / "v.mp4"), qwen.clip(grid=(8, 30)).frames, 1)
    captioner, shapes = load_captioner(str(tmp_path / "qwen"), "cpu", "float32"), []
    captioner.model.model.tower.vision.register_forward_pre_hook(
        lambda _, __, options: shapes.append(options["grid_thw"][0, 1:].tolist()), with_kwargs=True
    )
    _caption(captioner, [Window(video, 1, 5, "")], frames=2, prompt="Describe.", max_new_tokens=1)
    captioner.model.open(video, frames=2)
    assert shapes[0] == shapes[-1] == [16, 60]
    assert "keeps the aspect" in specify("captioner", str(tmp_path / "qwen"), ["cpu"], "float32", 1).identity
