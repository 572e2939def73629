"""The shortlist goes through the language model together. `test_source_prompts.py` compares that with the sources."""

import pytest
import torch

from divid.inference import VideoModel
from divid.model import Evidence
from divid.model.shortlist import likely_frames
from tests import tiny
from tests.model import promises

each_k = pytest.mark.parametrize("k", [2, 3], ids=["layers choose", "k is the shortlist"])


@each_k
@pytest.mark.parametrize(
    "settings",
    [tiny.JOINT, tiny.DISTILLED, tiny.JOINT | {"filler_frames": 2}],
    ids=["untrained", "distilled", "fillers"],
)
def test_logits_and_gradients_equal_the_reference(k, settings):
    promises.assert_equals_the_paper(*tiny.build(**settings, num_keyframes=k), promises.two_turns())


@each_k
def test_a_cache_changes_nothing_and_answers_do_not_vote(k):
    model, processor = tiny.build(**tiny.JOINT, num_keyframes=k)
    promises.assert_cache_changes_nothing(model, processor, 0)
    promises.assert_answers_do_not_vote(model, processor)


@each_k
@torch.no_grad()
def test_a_sequence_does_not_depend_on_its_batch(k):
    model, processor = tiny.build(**tiny.JOINT, num_keyframes=k)
    chats = [promises.two_turns(), tiny.chat(None, "Hi.", "Ho."), promises.two_turns(1, 2), promises.two_turns(2, 5)]

    def logits(chats):
        return model(**tiny.training_batch(processor, *chats), logits_to_keep=2).logits

    torch.testing.assert_close(logits(chats), torch.cat([logits([chat]) for chat in chats]), atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_later_turn_votes_knowing_the_turns_before_it_with_a_cache_as_without(monkeypatch):
    monkeypatch.setattr("divid.model.shortlist._STANDS_OUT", 0)  # A random model's attention is flat.
    model, processor = tiny.build(**tiny.JOINT, num_keyframes=3)
    video, shortlists = VideoModel(model, processor).open(clip := tiny.clip()), set()
    letters = {"max_new_tokens": 5, "suppress_tokens": [*range(6), *range(100, 262)]}
    for first in ("Who?", "1234567890", "What is the dog's colour?", "ZZZZZZZZZZZZZZZZZZZZZZZZ"):
        chat = video.chat()
        earlier, later = chat.ask(first, **letters), chat.ask("Why?", **letters)
        inputs = tiny.training_batch(processor, tiny.chat(clip, first, earlier.text, "Why?", "So."))
        model(**inputs, evidence=(evidence := Evidence()))
        assert later.keyframes[0] == evidence.keyframes[0][1].tolist()
        shortlists.add(tuple(later.keyframes[0]))
    assert len(shortlists) > 1


def test_a_shortlist_that_comes_again_takes_no_second_pass():
    model, processor = tiny.build(**tiny.JOINT)
    video, passes = VideoModel(model, processor).open(tiny.clip()), []
    model.model.register_forward_pre_hook(lambda _, args: passes.append(args[1].kv_wanted is not None))
    assert video.ask("Who?", max_new_tokens=1) == video.ask("Who?", max_new_tokens=1)
    assert passes == [False, True, False, False, False]  # vote, keyframes, prefill; then vote and prefill


def test_a_distilled_models_scores_are_the_votes_that_chose_its_keyframes():
    video = VideoModel(*tiny.build(**tiny.DISTILLED, num_keyframes=3)).open(tiny.clip())
    questions = ["Who?", "1234567890", "What is the dog's colour?", "ZZZZZZZZZZZZZZZZZZZZZZZZ"]
    for question, answer in zip(questions, video.ask_many(questions, max_new_tokens=1), strict=True):
        assert answer.scores == pytest.approx(video.ask(question, max_new_tokens=1).scores, abs=1e-4)
        best = [answer.times[frame] for frame in likely_frames(torch.tensor(answer.scores))[:1]]
        assert best
        assert best[0] in answer.keyframes[0]
