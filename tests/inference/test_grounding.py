import numpy as np
import pytest
import torch

from divid.inference import VideoModel
from divid.video import Clip
from tests import tiny
from tests.model.test_lazy_tower import frames_seen
from tests.searching import colours


@pytest.mark.parametrize("settings", [{}, {"selection": "debiased"}, {"framework": "slow_fast"}], ids=str)
@torch.no_grad()
def test_a_frames_score_is_a_plain_vlms_yes_against_no_on_that_frame_alone(settings):
    model, processor = tiny.build(num_frames=8, **settings)
    clip = tiny.clip(frames=8)
    answer = VideoModel(model, processor).open(clip).ground("a cat")
    plain, plain_processor = tiny.build(framework="full")
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    pictures = [Clip(frame[None], np.zeros(1), 1.0) for frame in clip.frames]
    inputs = plain_processor(['Does this frame show "a cat"? Answer yes or no.'] * 8, pictures)
    odds = plain(**inputs, logits_to_keep=1).logits[:, 0].exp()
    yes, no = (odds[:, processor.tokenizer(letters)["input_ids"]].sum(1) for letters in ("Yy", "Nn"))
    assert answer.scores == pytest.approx((yes / no).log().tolist(), abs=1e-4)
    assert answer.source == "scores"


def test_a_model_that_writes_timestamps_is_read_and_kept_inside_the_window():
    model, processor = tiny.build(writes_timestamps=True)
    video = VideoModel(model, processor).open(tiny.clip(), start=2, end=5)
    tokens = [*processor.tokenizer("From 1 to 3 s and 4 to 9 s.")["input_ids"], 2]
    start = len(video._encoded.tokens) + len(processor.builder.question(processor.prompts.ask_grounding("a cat")).ids)
    answer = video.ground("a cat", prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - start]])
    assert (answer.question, answer.source, answer.spans) == ("a cat", "text", [(2, 3), (4, 5)])


def test_a_still_video_is_asked_once_and_gives_the_whole_span():
    clip = tiny.clip(frames=6)
    clip.frames[:] = clip.frames[0]
    owner = VideoModel(*tiny.build(**tiny.LAZY))
    sizes = frames_seen(owner.model)
    assert owner.open(clip).ground("a cat", best_guess=True).spans == [(0, 6)]
    assert sizes == [8, 16]


def test_all_queries_share_a_few_frames_in_full():
    owner = VideoModel(*tiny.build(num_frames=32, shortlist=3))
    sizes = frames_seen(owner.model)
    answers = owner.open(tiny.clip(frames=32)).ground_many(["a cat", "a door", "1234"], best_guess=True)
    assert sizes.count(16) == len({time for answer in answers for time in answer.keyframes[0]}) <= 16
    assert all(answer.spans and len(answer.scores) == 32 for answer in answers)


def test_a_frame_passes_through_the_llm_once_and_a_verdict_does_not_depend_on_earlier_queries():
    owner, clip, passes = VideoModel(*tiny.build(num_frames=4)), tiny.clip(frames=4), []
    alone, video = owner.open(clip).ground("a door"), owner.open(clip)
    video.ground("a cat")
    owner.model.model.register_forward_pre_hook(lambda *_: passes.append(1))
    assert video.ground("a door") == alone
    assert len(passes) == 4


@pytest.mark.parametrize("shortlist", [0, 3])
def test_with_an_encoder_every_occurrence_or_none_also_on_frames_in_memory_and_reopened(shortlist, tmp_path):
    frames, encoder = np.full((24, 16, 16, 3), colours.GREY, np.uint8), colours.save(tmp_path / "encoder")
    frames[2:5] = frames[10:12] = frames[20:] = colours.COLOURS["red"]
    owner = VideoModel(*tiny.build(num_frames=24, shortlist=shortlist, scramble=False))
    video = owner.open(frames, times=range(24), encoder=encoder)
    video.save(tmp_path / "a.divid")
    red, blue = video.ground_many(["red", "blue"])
    assert sorted(red.spans) == [(1.5, 4.5), (9.5, 11.5), (19.5, 24)] and (blue.spans, blue.text) == ([], "Not found.")
    assert owner.reopen(tmp_path / "a.divid", encoder=encoder).ground_many(["blue", "red"]) == [blue, red]
    assert len(video.ground("blue", best_guess=True).spans) == 1
