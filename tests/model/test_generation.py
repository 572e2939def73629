import copy

import pytest
import torch
import torch.nn.functional as F

from tests import tiny
from tests.model.promises import assert_cache_changes_nothing, assert_same_generation, generate


@pytest.fixture(scope="module")
def built():
    return tiny.build()


def mixed_batch():
    """Two questions on one video, one on another and shorter, and text alone."""
    video = tiny.clip(1)
    return ["Who?", "What does the second person hold?", "Why so?", "Hello there."], [
        video,
        video,
        tiny.clip(2, 1),
        None,
    ]


@pytest.mark.parametrize("seed", range(10))
def test_cached_generation_equals_recomputing(seed):
    assert_cache_changes_nothing(*tiny.build(seed, llm=("qwen2", "llama")[seed % 2]), seed)


def test_an_answer_that_outgrows_its_block_equals_recomputing(built):
    model, processor = built
    inputs = processor(*mixed_batch())
    cached = generate(model, inputs, 150)
    new = cached.sequences.shape[1] - inputs["input_ids"].shape[1]
    masks = {"attention_mask": F.pad(inputs["attention_mask"], (0, new), value=1)}
    masks["voter_mask"] = F.pad(inputs["voter_mask"], (0, new))
    with torch.no_grad():
        logits = model(**{**inputs, **masks, "input_ids": cached.sequences}).logits[:, -new - 1 : -1]
    torch.testing.assert_close(torch.stack(cached.logits, 1), logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_equals_its_samples_alone(built, side):
    model, processor = built
    together = generate(model, processor(*mixed_batch(), padding_side=side))
    for row, (question, video) in enumerate(zip(*mixed_batch(), strict=True)):
        alone = generate(model, processor(question, video))
        assert torch.equal(together.sequences[row, -8:], alone.sequences[0, -8:])
        torch.testing.assert_close(
            torch.stack(together.logits)[:, row], torch.stack(alone.logits)[:, 0], atol=2e-4, rtol=0
        )


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.5},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_sampling_and_beams_equal_an_uncached_run(built, options):
    model, processor = built
    runs = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        runs.append(generate(model, processor(*mixed_batch()), use_cache=use_cache, **options))
    assert_same_generation(*runs)


def second_turn(processor, inputs, first):
    question = torch.tensor([processor.builder.question("And after that?", later_turn=True).ids]).expand(len(first), -1)
    answer, asked = first.shape[1] - inputs["input_ids"].shape[1], question.shape[1]
    return {
        **inputs,
        "input_ids": torch.cat([first, question], 1),
        "attention_mask": F.pad(inputs["attention_mask"], (0, answer + asked), value=1),
        "voter_mask": F.pad(F.pad(inputs["voter_mask"], (0, answer)), (0, asked), value=1),
    }


@pytest.mark.parametrize(("name", "beams"), [("cache", 1), ("past_key_values", 1), ("past_key_values", 2)])
def test_a_second_turn_on_the_cache_equals_an_uncached_run(built, name, beams):
    model, processor = built
    inputs = processor(*mixed_batch())
    first = generate(model, inputs)
    again = second_turn(processor, inputs, first.sequences)
    cached = generate(model, again, num_beams=beams, **{name: first.past_key_values})
    assert_same_generation(cached, generate(model, again, num_beams=beams, use_cache=False))


def test_a_copied_cache_goes_on_by_itself_and_shares_the_video(built):
    model, processor = built
    inputs = processor("Who?", tiny.clip())
    first = generate(model, inputs)
    original, copied = first.past_key_values, copy.deepcopy(first.past_key_values)
    again = second_turn(processor, inputs, first.sequences)
    with torch.no_grad():
        model(torch.tensor([[7, 8, 9]]), cache=copy.deepcopy(original))
    assert_same_generation(generate(model, again, cache=copied), generate(model, again, cache=original))
    assert copied.kv is original.kv


@torch.no_grad()
def test_forward_by_hand_with_a_cache_equals_one_call(built):
    model, processor = built
    inputs = tiny.training_batch(processor, tiny.chat(tiny.clip(), "Who?", "A man in a hat.", "When?", "Now."))
    del inputs["labels"], inputs["attention_mask"]
    whole = model(**inputs).logits
    ids, voters = inputs["input_ids"], inputs["voter_mask"]
    video_end = int(inputs["video_layout"][0, :2].sum())
    answer = video_end + int(voters[0, video_end:].argmin())
    first = model(**{**inputs, "input_ids": ids[:, :video_end], "voter_mask": None}, use_cache=True)
    logits = [first.logits]
    for part in (slice(video_end, answer + 2), slice(answer + 2, answer + 3), slice(answer + 3, None)):
        mask = voters[:, part] if voters[:, part].any() else None
        logits.append(model(ids[:, part], voter_mask=mask, past_key_values=first.past_key_values).logits)
    torch.testing.assert_close(torch.cat(logits, 1), whole, atol=1e-4, rtol=0)


def test_a_prefill_chunk_that_splits_the_video_or_the_prompt_is_refused(built):
    model, processor = built
    inputs = processor("What happens next?", tiny.clip())
    with torch.no_grad():
        inputs["tower_features"] = model.tower(inputs.pop("pixel_values"))
    for size, message in ((10, "a video must arrive in one call"), (inputs["input_ids"].shape[1] - 4, "run of voters")):
        with pytest.raises(ValueError, match=message):
            generate(model, inputs, prefill_chunk_size=size)


def test_prompts_on_an_encoded_video_generate_as_they_do_alone():
    model, processor = tiny.build()
    cache = model.encode_video(**processor("Anything.", tiny.clip()))
    for question in ("Who?", "And where is that?"):
        inputs = processor(question, tiny.clip())
        alone = generate(model, inputs)
        with model.tower.register_forward_hook(lambda *_: pytest.fail("the tower ran again")):
            assert_same_generation(generate(model, inputs, cache=copy.deepcopy(cache)), alone)


def test_encoding_needs_videos_that_end_together():
    model, processor = tiny.build()
    with pytest.raises(ValueError, match="needs a video in every sequence"):
        model.encode_video(**processor("Who?"))
    with pytest.raises(ValueError, match="end in different columns"):
        model.encode_video(**processor(["Who?", "And where?"], tiny.clip()))
