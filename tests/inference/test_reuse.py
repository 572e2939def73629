"""What a video keeps for further questions, and when it refuses to answer."""

import warnings

import numpy as np
import pytest
import torch

from divid.inference import VideoModel
from tests import tiny
from tests.model.test_lazy_tower import frames_seen

QUESTIONS = ["Who?", "Where does the dog go?", "1234567890", "Why, oh why?"]
SHORT = {"max_new_tokens": 4}


@pytest.fixture
def every_frame_stands_out(monkeypatch):
    """A random model's attention is flat, and every question's shortlist would be the same."""
    monkeypatch.setattr("divid.model.prefill._STANDS_OUT", 0)


@pytest.mark.parametrize("settings", [{}, {"shortlist": 3}, tiny.LAZY, tiny.JOINT | {"int8_tower": True}], ids=str)
def test_an_answer_does_not_depend_on_what_was_asked_before(settings, every_frame_stands_out):
    owner = VideoModel(*tiny.build(**settings))
    fresh = [owner.open(tiny.clip(frames=6)).ask(question, **SHORT) for question in QUESTIONS]
    video = owner.open(tiny.clip(frames=6))
    assert [video.ask(question, **SHORT) for question in QUESTIONS[::-1]] == fresh[::-1]  # To the last bit of a score.
    assert [(a.text, a.keyframes) for a in video.ask_many(QUESTIONS, **SHORT)] == [(a.text, a.keyframes) for a in fresh]


def test_no_frame_is_seen_in_full_twice_in_memory_in_the_cache_or_in_a_file(tmp_path, every_frame_stands_out):
    owner = VideoModel(*tiny.build(**tiny.LAZY))
    sizes, video = frames_seen(owner.model), owner.open(tiny.clip(), cache=True)
    assert sizes == [8] * 6
    answers = [video.ask(question, **SHORT) for question in QUESTIONS]
    assert 3 < sizes.count(16) <= 6
    video.save(tmp_path / "video.divid")
    sizes.clear()
    for same in (video, owner.open(tiny.clip(), cache=True), owner.reopen(tmp_path / "video.divid")):
        assert [same.ask(question, **SHORT) for question in QUESTIONS] == answers
    assert not sizes


def test_a_file_saved_before_any_question_can_still_see_frames_in_full(tmp_path):
    owner = VideoModel(*tiny.build(**tiny.LAZY))
    (video := owner.open(tiny.clip())).save(tmp_path / "video.divid")
    assert owner.reopen(tmp_path / "video.divid").ground("a cat") == video.ground("a cat")


@pytest.mark.parametrize(("memory_mb", "again"), [(1, 0), (0, 4)])
def test_no_question_projects_a_frame_twice_within_the_memory_limit(memory_mb, again):
    owner, projected = VideoModel(*tiny.build(keyframe_memory_mb=memory_mb)), []
    for layer in owner.model.model.layers:
        layer.keyframe_projector.register_forward_hook(lambda _, inputs, __: projected.append(len(inputs[0])))
    video = owner.open(tiny.clip())
    first = video.ask("Who?", **SHORT)
    assert sum(projected) == 4
    assert video.ask("Who?", **SHORT) == first
    assert sum(projected) == 4 + again


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(tiny.build(seed=1)[0].state_dict()),
        lambda model: model.load_state_dict(tiny.build(seed=1)[0].state_dict(), assign=True),
        lambda model: model.connector.linear_1.weight.data.mul_(2),
        lambda model: model.to(torch.bfloat16),
    ],
    ids=["copied", "assigned", "through data", "dtype"],
)
def test_a_video_refuses_to_answer_once_the_weights_have_changed(change):
    owner = VideoModel(*tiny.build())
    video = owner.open(tiny.clip())
    chat = video.chat()
    chat.ask("Who?", **SHORT)
    change(owner.model)
    for ask in (video.ask, video.ground, chat.ask, lambda text: video.ask_many([text])):
        with pytest.raises(ValueError, match="the model has changed"):
            ask("Who?")


@pytest.mark.parametrize("settings", [{}, {"framework": "full"}, tiny.LAZY, tiny.JOINT], ids=str)
def test_an_overflow_is_an_error_and_not_an_answer(settings):
    model, processor = tiny.build(**settings)
    with torch.no_grad():
        for weight in model.connector.parameters():
            weight *= 1e30
    video = VideoModel(model, processor).open(tiny.clip())
    for ask in (video.ask, video.ground):
        with pytest.raises(ValueError, match="computed NaN"):
            ask("Who?", **SHORT)


def test_a_cut_file_warns_from_the_cache_too(tmp_path):
    av = pytest.importorskip("av")
    with av.open(path := tmp_path / "cut.mp4", "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=25, width=16, height=16, options={"g": "10"})
        for frame in [*map(av.VideoFrame.from_ndarray, tiny.clip(frames=60).frames), None]:
            container.mux(stream.encode(frame))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    owner, told = VideoModel(*tiny.build()), []
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            owner.open(path, cache=True)
        told.append([str(warning.message) for warning in caught])
    assert "cut off" in told[0][0]
    assert told[1] == told[0]


@pytest.mark.parametrize("frames", [1000, 3000])
def test_too_many_frames_are_refused_before_any_is_read(frames):
    owner = VideoModel(*tiny.build())
    assert len(owner.processor.builder.video(range(frames)).ids) > 8192
    sizes = frames_seen(owner.model)
    with pytest.raises(ValueError, match="use fewer frames"):
        owner.open(np.zeros((frames, 16, 16, 3), np.uint8), frames=frames, times=range(frames))
    assert not sizes
