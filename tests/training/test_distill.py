"""`divid distill` on tiny sources."""

import json
import shutil

import pytest
import torch

import divid
from divid.model import from_vlm
from divid.training.distill import vote
from divid.training.distill.lesson import Lesson
from divid.training.distill.run import distill
from divid.training.distill.student import Attempt
from divid.video.write import write_video
from tests import tiny
from tests.model import qwen
from tests.model.test_conversion import make_llava, make_smolvlm, saved
from tests.training import runs

SMALL = ["data.takes=2", "data.drills=1", "data.answer_tokens=3", "train.steps=4", "train.save_every=2"]
SMALL += ["model={num_frames: 8, shortlist: 2, int8_tower: false}", "int8=false"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    for seed in range(3):
        write_video(folder / "videos" / f"{seed}.mp4", tiny.clip(seed, 24).frames, 4)
    torch.manual_seed(0)
    saved(make_smolvlm()[0], folder / "smolvlm")
    return folder


def overrides(folder, out, *changes, vlm=None):
    return [f"output={out}", f"vlm={vlm or folder / 'smolvlm'}", f"data.videos={folder / 'videos'}", *SMALL, *changes]


def divergences(model, processor, lesson):
    attempt = Attempt(model, processor, lesson)
    return attempt.divergences(attempt.vote()[1])


@pytest.fixture(scope="module")
def done(folder):
    distill("default", overrides(folder, folder / "done"))
    return folder / "done"


def test_the_student_comes_closer_to_its_teacher_and_only_its_own_weights_change(folder, done, tmp_path):
    shutil.copytree(
        done, out := tmp_path / "out", ignore=lambda at, names: set(names) - {"lessons"} if at == str(done) else ()
    )
    (out / "run.json").write_text('{"version": 1, "identity": {}}')
    distill("default", overrides(folder, out, "train.steps=24", "train.learning_rate=0.02", "train.save_every=0"))
    trained = divid.load(out)
    untrained, processor = from_vlm(folder / "smolvlm", num_frames=8, shortlist=2, int8_tower=False)
    lessons = [Lesson.read(path) for path in out.glob("lessons/?-?.*")]
    with torch.no_grad():
        before, after = (sum(divergences(m, processor, x).mean() for x in lessons) for m in (untrained, trained.model))
    assert after < 0.8 * before
    weights = trained.model.state_dict()
    changed = {
        name.split(".")[3] for name, old in untrained.state_dict().items() if not torch.equal(old, weights[name])
    }
    assert changed == {"router"} and trained.model.vote.weight.any()
    assert len({gate for _, gate in trained.open(tiny.clip()).ask("Who is it?", max_new_tokens=1).gates}) == 3


def test_the_report_has_before_after_the_control_and_the_source_on_fewer_frames(done):
    figures = json.loads((done / "report.json").read_text())["figures"]
    assert [name.split()[0] for name in figures] == ["before", "after", "after,", "the"]
    assert all({"ordinary", "brief events", "order"} <= set(row) and row["ordinary"] >= 0 for row in figures.values())


@torch.no_grad()
def test_the_teacher_is_the_source_and_the_student_is_the_model_as_it_answers(folder, done):
    lesson, clip = Lesson.read(done / "lessons/held-out-0-0.safetensors"), folder / "videos/0.mp4"
    teacher, processor = from_vlm(folder / "smolvlm", framework="full", num_frames=8)
    student = divid.load(done, dtype="float32")
    logits = {model: [] for model in (teacher, student.model)}
    for question, answer in zip(lesson.questions, lesson.answers(), strict=True):
        for model, own in ((teacher, processor), (student.model, student.processor)):
            inputs, more = dict(own(question.text, clip)), torch.tensor([answer[:-1]], dtype=torch.long)
            inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
            inputs["voter_mask"] = torch.cat([inputs["voter_mask"], 0 * more], 1)
            logits[model].append(model(**inputs | {"attention_mask": None}, logits_to_keep=len(answer)).logits[0])
    assert lesson.divergences(torch.cat(logits[teacher])).abs().max() < 1e-5
    tried = divergences(student.model, student.processor, lesson)
    torch.testing.assert_close(tried, lesson.divergences(torch.cat(logits[student.model])), atol=1e-5, rtol=0)


def test_a_killed_run_keeps_its_lessons_and_resumes_to_the_same_weights(folder, done, tmp_path, capsys):
    shutil.copytree(done, out := tmp_path / "out")
    record = json.loads((out / "run.json").read_text())
    del record["result"]
    (out / "run.json").write_text(json.dumps(record))
    shutil.rmtree(out / "checkpoint-4")
    (out / "lessons/1-1.safetensors").unlink()
    kept = (out / "lessons/0-0.safetensors").stat().st_mtime_ns
    distill("default", overrides(folder, out))
    assert "resuming from" in capsys.readouterr().err
    assert (out / "lessons/0-0.safetensors").stat().st_mtime_ns == kept
    runs.assert_same_weights(out, done, atol=1e-6)


def test_two_ranks_under_deepspeed_share_the_lessons_and_end_with_the_weights_of_one(folder, tmp_path):
    changes = "train.global_batch=2", "train.adam_epsilon=1e-3", "train.save_every=0"
    distill("default", overrides(folder, tmp_path / "alone", *changes))
    _, *given = overrides(folder, None, *changes, "train.deepspeed=zero2.json")
    codes, errors = runs.launch(tmp_path, tmp_path / "out", given, ranks=2, command="distill")
    assert codes == [0, 0] and "engine: DeepSpeed ZeRO-2, 2 x cpu" in errors[0], errors
    ours, alone = (runs.weights(tmp_path / name) for name in ("out", "alone"))
    torch.testing.assert_close(ours.pop("vote.weight"), alone.pop("vote.weight"), atol=0.05, rtol=0)
    torch.testing.assert_close(ours, alone, atol=1e-4, rtol=2e-3)


def test_the_vote_learns_which_head_finds_the_frame():
    generator, known = torch.Generator().manual_seed(0), []
    for take in range(60):
        gains, right = torch.randn(2, 3, 8, generator=generator), torch.arange(9) == take % 9
        gains[1, 2] += 4 * right[:8]
        known.append(vote.Example(take // 4, gains, right))
    weight = vote.fit(known).flatten()
    assert weight[5] > 3 * weight[:5].abs().max()


def test_shipped_weights_serve_their_own_source_alone(folder, done, tmp_path, monkeypatch):
    (tmp_path / "shipped").mkdir()
    shutil.copy(done / "distilled.safetensors", tmp_path / "shipped")
    monkeypatch.setattr("divid.model.distilled.SHIPPED", tmp_path / "shipped")
    for dtype in ("float32", "bfloat16", "float16"):
        assert divid.load(folder / "smolvlm", dtype=dtype).model.vote.weight.any()
    ours, theirs = (divid.load(name, dtype="float32").model.state_dict() for name in (folder / "smolvlm", done))
    torch.testing.assert_close(ours, theirs)
    for settings in ({"distilled": False}, {"temporal_grid": 2}, {"framework": "full"}, {"shortlist": 0}):
        assert divid.load(folder / "smolvlm", **settings).model.vote is None
    saved(make_smolvlm()[0], tmp_path / "tuned")
    assert divid.load(tmp_path / "tuned").model.vote is None


@pytest.mark.parametrize("family", ["llava", *qwen.FAMILIES])
def test_every_family_distils(folder, tmp_path, family):
    saved(make_llava(-1)[0], tmp_path / "vlm") if family == "llava" else qwen.save(family, tmp_path / "vlm")
    changes = "train.steps=2", "data.takes=1", "int8=true", "train.gradient_checkpointing=true", "model.keyframe_grid=3"
    distill("default", overrides(folder, tmp_path / "out", *changes, vlm=tmp_path / "vlm"))
    loaded = divid.load(tmp_path / "out")
    assert loaded.model.model.correction.by_layer.any()
    assert loaded.open(folder / "videos/0.mp4").ask("Who?", max_new_tokens=2).keyframes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.held_out=[0.mp4, 1.mp4, 2.mp4]", "at least two videos"),
        ("data={train: [0.mp4], held_out: [0.mp4]}", "both for training and as held out"),
        ("data.train=[9.mp4]", "9.mp4"),
        ("model.shortlist=0", "distilled and filler_frames need joint_keyframes"),
    ],
)
def test_a_run_that_cannot_work_is_refused_at_once(folder, tmp_path, change, message):
    with pytest.raises((ValueError, OSError), match=message):
        distill("default", overrides(folder, tmp_path / "out", change))
    assert not (tmp_path / "out").exists()
