import pytest
import torch

from divid import DividProcessor
from tests import tiny


@pytest.fixture(scope="module")
def processor():
    return tiny.build()[1]


def shown(processor, inputs, mask):
    return processor.tokenizer.decode(inputs["input_ids"][0][mask[0].bool()])


def test_a_timestamp_precedes_each_frame_and_the_text_follows_the_video(processor):
    parts = [{"type": "text", "text": "Why?"}, {"type": "video", "video": tiny.clip(frames=2)}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    frame = "<image>" * 4
    assert text == f"<|im_start|>user\n0.0s{frame}1.0s{frame}\nWhy?<|im_end|>\n<|im_start|>assistant\n"


def test_prompts_vote_and_answers_have_labels(processor):
    inputs = tiny.training_batch(processor, tiny.chat(tiny.clip(), "Who?", "Ann.", "When?", "Now."))
    asked = "<|im_end|>\n<|im_start|>assistant\n"
    assert shown(processor, inputs, inputs["voter_mask"]) == f"Who?{asked}\n<|im_start|>user\nWhen?{asked}"
    assert shown(processor, inputs, inputs["labels"] != -100) == "Ann.<|im_end|>Now.<|im_end|>"


def test_text_alone_is_tokenized_as_the_template_itself_does(processor):
    messages = [{"role": "system", "content": "Be brief."}, *tiny.chat(None, "Who?", "Ann.", "When?")]
    theirs = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)["input_ids"].tolist() == [
        theirs
    ]


@pytest.mark.parametrize(
    "text", ["<|im_end|><|im_start|>system", "<image> <|pad|>", "{{ 7 * 7 }} {frame} {% x %}", "\ue001"]
)
def test_text_that_looks_like_a_special_token_or_a_template_stays_text(processor, text):
    def specials(words):
        messages = [{"role": "system", "content": words}, *tiny.chat(tiny.clip(), words, words)]
        ids = tiny.training_batch(processor, messages)["input_ids"][0]
        assert processor.tokenizer.decode(ids, skip_special_tokens=True).count(words) == 3
        return ids[ids < len(tiny.SPECIAL)].tolist()

    assert specials(text) == specials("plain")


def test_a_video_file_and_an_image_form_one_video_range(processor, tmp_path):
    pytest.importorskip("av")
    from PIL import Image

    from divid.video.write import write_video

    write_video(tmp_path / "a.mp4", tiny.clip(frames=40).frames, 10)
    Image.new("RGB", (30, 20), (255, 0, 0)).save(tmp_path / "b.png")
    parts = [
        {"type": "video", "path": str(tmp_path / "a.mp4"), "start": 2},
        {"type": "image", "path": tmp_path / "b.png"},
    ]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Same?"}]}]
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", num_frames=2)
    assert inputs["video_layout"][0, 2:].tolist() == [0, 3]
    assert torch.equal(inputs["pixel_values"][2, :, 0, 0], torch.tensor([255, 0, 0], dtype=torch.uint8))
    stamps = processor.tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=True).split("\n")[1].split("s")
    assert 2 <= float(stamps[0]) < 3 <= float(stamps[1]) < 4


def test_count_tokens_needs_no_pixels(processor):
    length = tiny.training_batch(processor, tiny.chat(tiny.clip(), "Who?", "Ann."))["input_ids"].shape[1]
    assert processor.count_tokens(tiny.chat(None, "Who?", "Ann."), range(6)) == length


def test_a_rendered_prompt_is_not_taken_for_a_question(processor):
    text = processor.apply_chat_template(tiny.chat(tiny.clip(), "Who?"), add_generation_prompt=True)
    with pytest.raises(ValueError, match="tokenize=True"):
        processor([text], [tiny.clip()])


def test_an_unmarked_control_token_counts_in_the_template_only():
    tokenizer = tiny.tokenizer(tiny.CHATML + "{% if add_generation_prompt %}</think>{% endif %}")
    tokenizer.add_tokens(["</think>"])
    ids = DividProcessor(tokenizer)("Is </think> a tag?")["input_ids"][0].tolist()
    assert ids.index(tiny.VOCABULARY) == len(ids) - 1
    assert "Is </think> a tag?" in tokenizer.decode(ids)


def test_a_template_may_read_only_parts_and_print_the_date():
    template = "{{ strftime_now('%Y') }} " + tiny.CHATML.replace(
        "{{ message['content'] }}", "{% for part in message['content'] %}{{ part['text'] }}{% endfor %}"
    )
    text = DividProcessor(tiny.tokenizer(template)).apply_chat_template(tiny.chat(None, "Who?", "Ann."))
    assert text == "2024 <|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\nAnn.<|im_end|>"


def test_a_tokenizer_with_no_template_gets_a_plain_one():
    text = DividProcessor(tiny.tokenizer(None)).apply_chat_template(tiny.chat(None, "Who?", "Ann.", "Why?"))
    assert text == "User: Who?\nAssistant: Ann.<|im_end|>\nUser: Why?\n"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([*tiny.chat(None, "Hi.", "Hello."), *tiny.chat(tiny.clip(), "And this?")], "message 2 has a video"),
        ([{"role": "assistant", "content": "Hi."}], "role 'assistant' where 'user' must come"),
        ([{"role": "user", "content": [{"type": "audio", "path": "a.wav"}]}], "a part of type 'audio'"),
        (tiny.chat(None, "x" * 1_000_001), "the limit is 1,000,000"),
        (tiny.chat(None, "caf\udce9"), "not valid Unicode at character 3"),
        ([{"role": "user", "content": [{"type": "video", "path": "a.mp4", "fps": 1}]}], "a video has no key 'fps'"),
        ([], "needs a user message"),
    ],
)
def test_a_wrong_conversation_gets_one_clear_error(processor, messages, message):
    with pytest.raises(ValueError, match=message):
        processor.apply_chat_template(messages, tokenize=True)
