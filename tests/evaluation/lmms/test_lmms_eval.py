"""Divid inside the real lmms-eval. `make test-lmms-eval` installs that apart from everything else."""

import json
import shlex
import sys
from functools import partialmethod

import pytest
import torch
from PIL import Image

import divid
from divid.video.write import write_video
from tests import tiny
from tests.test_docs import ROOT, blocks

pytest.importorskip("lmms_eval", reason="needs lmms-eval; run make test-lmms-eval")

TASK = """\
task: mine
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: generate_until
doc_to_visual: !function utils.visual
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 6, temperature: 0, top_p: 1.0, num_beams: 1, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lmms")
    tiny.save(folder / "my-divid")
    for seed in range(2):
        write_video(folder / f"{seed}.mp4", tiny.clip(seed, 40).frames, 2)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def loaded(folder):
    return divid.load(folder / "my-divid")


@pytest.fixture
def towers():
    """How many frames have gone through a tower, call by call."""
    counts = []

    def count(module, inputs, output):
        if type(module).__name__ == "Tower":
            counts.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield counts


def model(simple=False):
    from lmms_eval.models import get_model

    made = get_model("divid", simple).create_from_arg_string("pretrained=my-divid", {"batch_size": 2})
    made.task_dict = {"mine": {"test": [{}]}}
    return made


def request(*arguments):
    from lmms_eval.api.instance import Instance

    return Instance("generate_until", (*arguments, 0, "mine", "test"), 0, {"task": "mine", "doc_id": 0, "repeats": 1})


def chat(*visuals, texts=("Who?",), system=None, options=SHORT):
    roles = [("user", "assistant")[index % 2] for index in range(len(texts))]
    messages = [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in zip(roles, texts, strict=True)]
    messages[0]["content"][:0] = visuals
    opening = [{"role": "system", "content": system}] if system else []
    return request("", lambda _: opening + messages, options)


def video(source="0.mp4", **window):
    return {"type": "video", "url": source, **window}


def test_the_command_in_the_docs_encodes_each_video_once_and_answers_as_ask_does(folder, loaded, towers, monkeypatch):
    from lmms_eval.cli.dispatch import main
    from lmms_eval.tasks import TaskManager

    rows = [{"video": f"{n % 2}.mp4", "question": f"What is {'it ' * n}?"} for n in range(6)]
    answers = [loaded.open(row["video"], frames=32).ask(row["question"], **SHORT).text for row in rows]
    right = [answer if n < 3 else "something else" for n, answer in enumerate(answers)]
    lines = [json.dumps(row | {"answer": answer}) for row, answer in zip(rows, right, strict=True)]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    (folder / "tasks").mkdir()
    (folder / "tasks/mine.yaml").write_text(TASK)
    (folder / "tasks/utils.py").write_text("def visual(doc):\n    return [doc['video']]\n")
    (command,) = [code for code in blocks(ROOT / "docs/guides/evaluation.md", "bash") if code.startswith("lmms-eval")]
    own_task = "mine --include_path tasks --log_samples --output_path out --verbosity DEBUG"
    monkeypatch.setattr(sys, "argv", shlex.split(command.replace("videomme", own_task)))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))  # Slow.
    towers.clear()
    main()
    assert sum(towers) == 2 * 32
    (samples,), (results,) = (list(folder.glob(f"out/**/*{name}")) for name in ("mine.jsonl", "results.json"))
    given = sorted((row["doc_id"], row["filtered_resps"]) for row in map(json.loads, samples.read_text().splitlines()))
    assert [text for _, text in given] == answers
    assert len(set(answers)) > 2
    assert json.loads(results.read_text())["results"]["mine"]["exact_match,none"] == 0.5


def test_windows_system_messages_turns_pictures_and_plain_text_reach_the_model(loaded):
    frames = tiny.clip(frames=3)
    pictures = [{"type": "image", "url": Image.fromarray(frame)} for frame in frames.frames]
    window = loaded.open("0.mp4", start=4, end=9).ask("Who?", **SHORT).text
    plain = loaded.processor("Who?")
    plain = loaded.model.generate(**plain, **SHORT)[0, plain["input_ids"].shape[1] :]
    expected = [
        (chat(video()), loaded.open("0.mp4").ask("Who?", **SHORT).text),
        (chat(video(), options={"max_new_tokens": 2}), loaded.open("0.mp4").ask("Who?", max_new_tokens=2).text),
        (chat(video(start_time=4, end_time=9)), window),
        (chat(video({"path": "0.mp4", "video_start": 4, "video_end": 9})), window),
        (chat(video(), system="Be brief."), loaded.open("0.mp4", system="Be brief.").ask("Who?", **SHORT).text),
        (chat(video("1.mp4"), texts="ABC"), loaded.open("1.mp4").chat([("A", "B")]).ask("C", **SHORT).text),
        (chat(*pictures), loaded.open(frames, frames=3).ask("Who?", **SHORT).text),
        (chat(), loaded.processor.decode(plain, skip_special_tokens=True).strip()),
    ]
    assert model().generate_until([asked for asked, _ in expected]) == [text for _, text in expected]


def test_neighbours_share_decoded_pictures(towers):
    def pictures(seed):
        return [{"type": "image", "url": Image.fromarray(frame)} for frame in tiny.clip(seed, 3).frames]

    first, again, other = model().generate_until([chat(*pictures(seed)) for seed in (0, 0, 1)])
    assert (sum(towers), first == again, first == other) == (6, True, False)


def test_losses_are_the_models_own_with_the_video_encoded_once(loaded, towers):
    cases = [("0.mp4", "Who?", "A man."), (None, "Who?", "Me."), ("0.mp4", "Who?", "A dog"), ("0.mp4", "Why?", "So.")]
    scores = model(simple=True).loglikelihood([request(q, f" {a}", lambda _, v=v: v and [v]) for v, q, a in cases])
    assert sum(towers) == 6
    batches = [tiny.training_batch(loaded.processor, tiny.chat(*case)) for case in cases]
    with torch.inference_mode():  # in int8, as the plugin runs it
        losses = [loaded.model(**batch).loss.item() for batch in batches]
    assert scores == [(pytest.approx(loss, rel=1e-4), False) for loss in losses]


@pytest.mark.parametrize("simple", [False, True])
def test_a_task_of_several_rounds_gets_each_answer(loaded, simple):
    def doc_to_text(doc, round_idx, previous_output, previous_round_info):
        return ["1.mp4"], f"After {len(previous_output)}?", round_idx == 2, previous_output, None

    def doc_to_messages(doc, **so_far):
        if not so_far:
            return chat(video()).args[1](doc)
        _, text, *rest = doc_to_text(doc, **so_far)
        return chat(video("1.mp4"), texts=[text]).args[1](doc), *rest

    asked = request("Who?", SHORT, lambda _: ["0.mp4"], doc_to_text) if simple else request("", doc_to_messages, SHORT)
    expected = [loaded.open(name).ask(text, **SHORT).text for name, text in (("0.mp4", "Who?"), ("1.mp4", "After 1?"))]
    assert model(simple).generate_until_multi_round([asked]) == [expected]


def test_generation_options_and_stops():
    from divid.evaluation.lmms.answering import cut, generation_options

    assert generation_options({"temperature": 0.7, "top_p": 0.9, **SHORT}) == {
        "do_sample": True,
        "temperature": 0.7,
        "top_p": 0.9,
        **SHORT,
    }
    for greedy in ({"temperature": 0.0, "do_sample": True}, {"temperature": 1.0, "do_sample": False}, {"top_p": 1}):
        assert generation_options(greedy | SHORT) == {"do_sample": False, **SHORT}
    with pytest.warns(UserWarning, match="does not use.*image_aspect_ratio"):
        generation_options({"image_aspect_ratio": "pad"})
    assert cut("a\n\nb END c", ["\n\n", "END"]) == "a\n\nb "


def test_what_divid_cannot_read_is_named():
    with pytest.raises(ValueError, match=r"mine, document 0: .*not audio"):
        model().generate_until([chat({"type": "audio", "url": "a.wav"})])
    with pytest.raises(ValueError, match="must be the user's"):
        model().generate_until([chat(video(), texts="AB")])
