import itertools

import numpy as np
import pytest
import torch

from divid.inference import VideoModel
from divid.inference.encoded_video import Timeline
from divid.inference.grounding import Likeness, best_span
from divid.video import Clip
from tests import tiny
from tests.model.test_lazy_tower import frames_seen


def timeline(times, start, end):
    return Timeline(times=list(times), duration=end, start=start, end=end)


def test_a_span_reaches_halfway_to_the_next_frames_and_bridges_a_dip():
    assert best_span([0, 0, 5, 2, 5, 0, 0, 0], timeline(range(1, 16, 2), 0, 16)) == (4, 10)
    assert best_span([9, 0, 0], timeline([11, 13, 15], 10, 16)) == (10, 12)
    assert best_span([3, 3, 3], timeline([11, 13, 15], 10, 16)) == (10, 16)


@pytest.mark.parametrize("seed", range(10))
def test_the_run_is_the_best_of_all_runs(seed):
    scores = np.random.default_rng(seed).normal(size=12)
    gains = (scores - scores.mean()) / scores.std() - 0.5
    best = max(itertools.combinations(range(13), 2), key=lambda run: gains[slice(*run)].sum())
    assert best_span(scores, timeline(np.arange(12) + 0.5, 0, 12)) == best


@pytest.mark.parametrize("seed", range(10))
def test_the_fitted_run_leaves_the_least_squared_error_of_all_runs_that_stand_above_the_rest(seed):
    scores = np.random.default_rng(seed).normal(size=12)

    def error(run):
        inside, outside = scores[slice(*run)], np.delete(scores, slice(*run))
        above = len(outside) and inside.mean() > outside.mean()
        return inside.var() * len(inside) + outside.var() * len(outside) if above else np.inf

    best = min(itertools.combinations(range(13), 2), key=error)
    assert best_span(scores, timeline(np.arange(12) + 0.5, 0, 12), fitted=True) == best


@pytest.mark.parametrize("settings", [{}, {"selection": "debiased"}, {"framework": "slow_fast"}], ids=str)
@torch.no_grad()
def test_a_frames_score_is_a_plain_vlms_yes_against_no_on_that_frame_alone(settings):
    model, processor = tiny.build(num_frames=20, **settings)
    clip = tiny.clip(frames=20)
    answer = VideoModel(model, processor).open(clip).ground("a cat")
    plain, plain_processor = tiny.build(framework="full")
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    pictures = [Clip(frame[None], np.zeros(1), 1.0) for frame in clip.frames]
    inputs = plain_processor(['Does this frame show "a cat"? Answer yes or no.'] * 20, pictures)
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


def test_a_brief_event_is_among_the_frames_asked_and_like_frames_get_like_scores():
    scenes = torch.tensor([0] * 12 + [1] + [0] * 9 + [2] * 10)
    looks = torch.eye(3)[scenes] + 0.02 * torch.randn(32, 3, generator=torch.manual_seed(0))
    likeness, truth = Likeness(looks), torch.tensor([-2.0, 3.0, 0.0])[scenes]
    asked = likeness.most_telling(3)
    assert scenes[asked].sort().values.tolist() == [0, 1, 2]
    assert likeness.spread(asked, truth[asked].tolist()) == pytest.approx(truth.tolist(), abs=0.3)


def test_a_still_video_is_asked_once_and_gives_the_whole_span():
    clip = tiny.clip(frames=6)
    clip.frames[:] = clip.frames[0]
    owner = VideoModel(*tiny.build(**tiny.LAZY))
    sizes = frames_seen(owner.model)
    assert owner.open(clip).ground("a cat").spans == [(0, 6)]
    assert sizes == [8, 16]


def test_with_a_shortlist_all_queries_share_a_few_frames_whose_scores_are_those_of_every_frame_in_full():
    lazy, eager = (VideoModel(*tiny.build(num_frames=16, shortlist=shortlist)) for shortlist in (3, 0))
    sizes, queries = frames_seen(lazy.model), ["a cat", "the door opens", "1234"]
    ours, exact = (owner.open(tiny.clip(frames=16)).ground_many(queries) for owner in (lazy, eager))
    assert sizes.count(16) == 6
    for a, b in zip(ours, exact, strict=True):
        assert sum(abs(x - y) < 1e-4 for x, y in zip(a.scores, b.scores, strict=True)) == 6
