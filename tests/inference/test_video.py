import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GenerationConfig

from divid.inference import VideoModel
from divid.inference.answer import word_gates
from tests import tiny

QUESTIONS = [f"What is thing number {'very ' * (n % 4)}{n}?" for n in range(16)]
SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def owner():
    model, processor = tiny.build()
    # Printable ASCII alone, so that a random answer survives decoding and tokenizing again.
    letters = processor.tokenizer("abcdefghijklmnopqrstuvwxyz")["input_ids"]
    model.generation_config.suppress_tokens = sorted(set(range(tiny.VOCABULARY)) - set(letters))
    return VideoModel(model, processor)


@pytest.fixture
def video(owner):
    return owner.open(tiny.clip())


def uncached(owner, *texts, **options):
    inputs = owner.processor.apply_chat_template(
        tiny.chat(tiny.clip(), *texts), add_generation_prompt=True, tokenize=True
    )
    output = owner.model.generate(**inputs, use_cache=False, **SHORT, **options)
    return owner.processor.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


def logits_of(model, run):
    seen = []
    hook = model.lm_head.register_forward_hook(lambda module, inputs, output: seen.append(output))
    run()
    hook.remove()
    return torch.cat(seen)


def test_a_further_question_has_the_logits_of_a_fresh_run(owner, video):
    video.ask("Something else first?", **SHORT)
    ours = logits_of(owner.model, lambda: video.ask("Who is there?", **SHORT))
    torch.testing.assert_close(
        ours, logits_of(owner.model, lambda: uncached(owner, "Who is there?")), atol=1e-4, rtol=0
    )


def test_sixteen_questions_equal_each_alone_and_keep_one_unmoved_copy_of_the_video(owner, video):
    store = video._encoded.kv
    before = {name: (k.data_ptr(), k[: store.video_tokens].clone()) for name, (k, _) in store.layers.items()}
    rows = []
    hooks = [owner.model.tower.register_forward_hook(lambda *_: pytest.fail("the tower ran again"))]
    hooks.append(
        owner.model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: rows.append(len(out)))
    )
    together, alone = video.ask_many(QUESTIONS, **SHORT), [video.ask(question, **SHORT) for question in QUESTIONS]
    for hook in hooks:
        hook.remove()
    assert [(a.text, a.keyframes) for a in together] == [(a.text, a.keyframes) for a in alone]
    assert len({a.text for a in together}) > 1
    assert rows[0] == sum(len(owner.processor.builder.question(question).ids) for question in QUESTIONS)
    for name, (k, _) in store.layers.items():
        assert k.data_ptr() == before[name][0]
        assert torch.equal(k[: store.video_tokens], before[name][1])


def test_asking_again_and_again_takes_no_more_memory(video):
    capacity = video._encoded.kv.capacity
    for _ in range(6):
        video.ask_many(QUESTIONS, max_new_tokens=1)
    assert video._encoded.kv.capacity == capacity


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_chat_equals_uncached_runs_while_other_questions_come_between(owner, video, options):
    chat, texts = video.chat(), []
    for question in ("Who?", "And where?", "Why is that?"):
        texts += [question, chat.ask(question, **SHORT, **options).text]
        assert texts[-1] == uncached(owner, *texts[:-1], **options)
        video.ask_many(QUESTIONS * 3, batch_size=48, max_new_tokens=1)  # Enough to make the store grow.
    assert [word for word, _ in chat.history[-1].gates] == ["Why", "is", "that?"]


def test_an_interrupted_turn_leaves_the_chat_as_it_was(owner, video):
    def interrupt(text):
        raise KeyboardInterrupt

    chat = video.chat()
    first = chat.ask("Who?", **SHORT).text
    with pytest.raises(KeyboardInterrupt):
        chat.ask("Never mind.", stream=interrupt, **SHORT)
    assert chat.ask("Where?", **SHORT).text == uncached(owner, "Who?", first, "Where?")


def test_streamed_pieces_add_up_to_the_answer(owner, video):
    pieces, tokens = [], owner.processor.tokenizer(" From 1 to 3 seconds. \n")["input_ids"]
    start = len(video._encoded.tokens) + len(owner.processor.builder.question("When?").ids)
    script = {"prefix_allowed_tokens_fn": lambda _, ids: [[*tokens, 2][len(ids) - start]], "suppress_tokens": None}
    answer = video.ask("When?", stream=pieces.append, **script)
    assert len(pieces) > 3
    assert "".join(pieces) == answer.text == "From 1 to 3 seconds."
    assert (answer.spans, answer.truncated) == ([(1, 3)], False)


def test_an_answer_carries_its_evidence_as_json(video):
    answer = json.loads(json.dumps(video.ask("Who is it?", **SHORT).to_dict()))
    assert answer["truncated"]
    assert answer["times"] == [0, 1, 2, 3, 4, 5]
    assert len(answer["scores"]) == 6
    assert [len(layer) for layer in answer["keyframes"]] == [2, 2]
    assert [word for word, _ in answer["gates"]] == ["Who", "is", "it?"]


def test_a_words_gate_is_the_mean_of_its_tokens():
    tokenizer = tiny.tokenizer()
    assert word_gates(tokenizer, tokenizer("é b")["input_ids"], [0.2, 0.4, 0.5, 0.9]) == [
        ("é", pytest.approx(0.3)),
        ("b", 0.9),
    ]


def test_threads_may_share_a_video(video):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda question: video.ask(question, **SHORT).text, QUESTIONS[:8]))
    assert answers == [answer.text for answer in video.ask_many(QUESTIONS[:8], **SHORT)]


@pytest.mark.parametrize("framework", ["full", "slow_fast"])
def test_a_rival_answers_with_no_keyframes(framework):
    answer = VideoModel(*tiny.build(framework=framework)).open(tiny.clip()).ask("Who?", **SHORT)
    assert (answer.keyframes, answer.scores, answer.gates) == ([], [], [])


def test_a_wrong_question_gets_one_clear_error(video):
    with pytest.raises(ValueError, match="the question is empty"):
        video.ask("  ")
    with pytest.raises(TypeError, match="give a list of texts"):
        video.ask_many("Who?")
    with pytest.raises(ValueError, match="over the model's max_position_embeddings of 8192"):
        video.ask("why " * 3000)


def test_the_neutral_question_gets_evenly_spaced_keyframes():
    model, processor = tiny.build(selection="debiased", num_frames=16, num_keyframes=4)
    answer = VideoModel(model, processor).open(tiny.clip(frames=16)).ask(processor.prompts.neutral, **SHORT)
    assert answer.keyframes == [[2, 6, 10, 14]] * 2


def test_a_video_survives_a_growth_that_stopped_after_one_layer(video):
    before, store = video.ask("Who?", **SHORT), video._encoded.kv
    store.layers["0"] = tuple(torch.cat([rows, rows, rows]) for rows in store.layers["0"])
    assert video.ask("Who?", **SHORT) == before
    assert video.ask_many(["Who?"] * 64, batch_size=64, **SHORT)[-1].text == before.text


def test_options_of_generate_are_used_or_refused(video):
    torch.manual_seed(0)
    config = GenerationConfig(do_sample=True, temperature=5.0, max_new_tokens=7)
    texts = {video.ask("Who?", generation_config=config).text for _ in range(3)}
    assert [len(text) for text in texts] == [7, 7, 7]
    with pytest.raises(ValueError, match="start"):
        video.ground("a cat", start=4)


def test_a_chat_goes_on_from_given_turns(owner, video):
    earlier = [("Who?", "A cat."), ("Where?", "On the mat.")]
    answer = video.chat(earlier).ask("Why is that?", **SHORT)
    assert answer.text == uncached(owner, *earlier[0], *earlier[1], "Why is that?")
    assert [word for word, _ in answer.gates] == ["Why", "is", "that?"]


def test_a_question_does_not_wait_for_one_on_another_video():
    model, processor = tiny.build()
    owner = VideoModel(model.train(), processor)
    first, second = owner.open(tiny.clip(0)), owner.open(tiny.clip(1))
    alone, meanwhile = second.ask("Why?", **SHORT), []

    def ask_the_other(input_ids, scores):
        meanwhile.append(pool.submit(second.ask, "Why?", **SHORT).result(timeout=60))
        assert not model.training
        return scores

    with ThreadPoolExecutor(1) as pool:
        first.ask("Who?", max_new_tokens=1, logits_processor=[ask_the_other])
    assert meanwhile == [alone]
    assert all(module.training for module in model.modules())


def test_a_keyword_wins_over_a_generation_config(video):
    config = GenerationConfig(max_new_tokens=7, min_new_tokens=2, suppress_tokens=[*range(6), *range(100, 262)])
    assert len(video.ask("Who?", generation_config=config, max_new_tokens=2).text) == 2


def test_a_stop_string_needs_no_tokenizer_and_does_not_count_as_truncation(video):
    options = {"max_new_tokens": 8, "suppress_tokens": [*range(6), *range(100, 262)]}
    whole = video.ask("Who?", **options)
    stopped = video.ask("Who?", stop_strings=[whole.text[1]], **options)
    assert (whole.truncated, stopped.truncated) == (True, False)
    assert stopped.text == whole.text[: whole.text.index(whole.text[1]) + 1]


def test_a_model_that_is_asked_to_think_gets_room_for_it(video):
    letters = {"suppress_tokens": [*range(6), *range(100, 262)]}
    assert len(video.ask("Think in <think> tags.", **letters).text) == 1024


def test_a_model_that_writes_no_span_grounds_by_its_frame_scores():
    letters = {"suppress_tokens": [*range(39), *range(100, 262)], "max_new_tokens": 3}
    written, scored = (VideoModel(*tiny.build(writes_timestamps=writes)).open(tiny.clip()) for writes in (True, False))
    assert written.ground("a cat", **letters) == scored.ground("a cat", **letters)
