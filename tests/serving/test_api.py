import io
import json

import openai
import pytest
import torch
from PIL import Image

from tests.inference.test_schema import SCHEMA
from tests.serving.servers import inline, served
from tests.speech.films import film


def test_an_answer_is_the_librarys_with_its_usage_and_its_evidence(server, model, video):
    true = model.open(video, frames=4, start=2, end=7).ask("Who?", max_new_tokens=8)
    first, again = (server.ask({"url": inline(video), "frames": 4, "start": 2, "end": 7}) for _ in range(2))
    assert [(one.choices[0].message.content, one.choices[0].finish_reason) for one in (first, again)] == [
        (true.text, "length")
    ] * 2
    assert first.usage.completion_tokens == 8 and first.usage.prompt_tokens_details.cached_tokens == 0
    assert 0 < again.usage.prompt_tokens_details.cached_tokens < again.usage.prompt_tokens
    evidence = server.http.get(f"/v1/chat/completions/{first.id}/evidence").json()
    assert evidence == json.loads(json.dumps({"object": "evidence", **true.to_dict()}))
    assert server.client.models.retrieve(server.client.models.list().data[0].id).id == "tiny"
    assert server.metric('tokens_total{kind="completion"}') == 16 and server.http.get("/health").status_code == 200


def test_many_turns_and_a_system_message(server, model, video):
    first = [{"type": "video_url", "video_url": {"url": inline(video)}}, {"type": "text", "text": "Who?"}]
    said = ("system", "Be brief."), ("user", first), ("assistant", "A cat."), ("user", "Where?")
    true = model.open(video, system="Be brief.").chat([("Who?", "A cat.")]).ask("Where?", max_new_tokens=8)
    assert server.text("", messages=[{"role": role, "content": content} for role, content in said]) == true.text


def test_text_alone_and_several_images(server, model):
    Image.new("RGB", (20, 20), "red").save(picture := io.BytesIO(), "PNG")
    for count in (0, 1, 2):
        parts = [{"type": "image_url", "image_url": {"url": inline(picture.getvalue())}}] * count
        own = [{"type": "image", "image": picture.getvalue()}] * count
        ours, theirs = ([{"role": "user", "content": [*x, {"type": "text", "text": "Hi"}]}] for x in (parts, own))
        inputs = model.processor.apply_chat_template(theirs, add_generation_prompt=True, tokenize=True)
        with torch.inference_mode():
            true = model.processor.tokenizer.decode(model.model.generate(**inputs, max_new_tokens=3)[0, -3:])
        assert server.text("", messages=ours, max_tokens=3) == true.strip()


def test_a_stream_adds_up_and_never_shows_a_stop_string(server, video):
    sampled = {"temperature": 1.5, "seed": 1, "max_tokens": 30}
    whole = server.text(inline(video), **sampled)
    chunks = list(
        server.ask(inline(video), stream=True, stream_options={"include_usage": True}, stop=whole[12:15], **sampled)
    )
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
        == whole.partition(whole[12:15])[0].rstrip()
    )
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].choices) == ("stop", []) and chunks[
        -1
    ].usage.completion_tokens < 30


def test_sampling(server, video):
    def text(**options):
        return server.text(inline(video), max_tokens=20, **options)

    assert text(temperature=2, seed=1) == text(temperature=2, seed=1) != text(temperature=2, seed=2)
    assert text(temperature=2) != text(temperature=2)
    assert text(temperature=2, top_p=1e-6) == text(temperature=2, extra_body={"top_k": 1}) == text()
    assert len(set(text(frequency_penalty=2))) > len(set(text(frequency_penalty=-2)))


def test_a_schema_is_obeyed(server, video):
    answer = server.ask(
        inline(video),
        max_tokens=64,
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    )
    assert (
        list(json.loads(answer.choices[0].message.content)) == ["n", "kind"]
        and answer.choices[0].finish_reason == "stop"
    )


def test_what_is_not_honoured_is_refused(server, video):
    cases = {"n": 2, "logprobs": True, "logit_bias": {"1": 1}, "max_tokens": 5000, "temperature": 3}
    for name, value in (cases | {"tools": [{"type": "function", "function": {"name": "f"}}]}).items():
        with pytest.raises(openai.BadRequestError) as refusal:
            server.ask(inline(video), **{name: value})
        assert refusal.value.param == name
    for url in (
        {"url": inline(video), "frames": 129},
        {"url": inline(video), "fps": 1},
        {"url": inline(video), "start": 99},
    ):
        with pytest.raises(openai.BadRequestError):
            server.ask(url)
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        server.ask(inline(video), model="gpt")
    with pytest.raises(openai.BadRequestError, match="the data URL: is not a video"):
        server.ask(inline(b"no video"), stream=True)
    assert server.http.post("/v1/chat/completions", content=b"{").json()["error"]["type"] == "invalid_request_error"
    assert server.http.get("/v1/nothing").json()["error"]["message"] and server.text(inline(video))


def test_an_upload_is_named_by_its_id_on_every_server_of_a_cache(server, model, video):
    file = server.client.files.create(file=video, purpose="vision")
    assert (file.filename, file.bytes, [one.id for one in server.client.files.list()]) == (
        "a.mp4",
        video.stat().st_size,
        [file.id],
    )
    with served(model) as other:
        content = [{"type": "file", "file": {"file_id": file.id}}, {"type": "text", "text": "Who?"}]
        assert (
            other.text(file.id)
            == other.text("", messages=[{"role": "user", "content": content}])
            == server.text(inline(video))
        )
    with pytest.raises(openai.BadRequestError, match=r" b\.mp4: is not a video"):
        server.client.files.create(file=("b.mp4", b"no video"), purpose="vision")
    assert server.client.files.delete(file.id).deleted and not list(server.client.files.list())
    with pytest.raises(openai.NotFoundError):
        server.ask(file.id)


def test_encoding_tells_its_progress_and_grounding_hears(server, model, tmp_path):
    video = {"url": inline(film(tmp_path / "a.mkv", 8, cues=[(2, 4, "Good morning")]))}
    lines = server.http.post("/v1/encode", json={"video_url": video}).text.split("\n\n")
    *steps, ready = (json.loads(line.removeprefix("data: ")) for line in lines[:-2])
    assert {"object": "progress", "step": "Encoding frames", "share": 1} in steps
    assert (ready["duration"], ready["transcript"]) == (8, [[2, 4, "Good morning"]])
    for more, spans in (({}, [[2, 4]]), ({"speech": False}, [])):
        found = server.http.post("/v1/ground", json={"video_url": video | more, "query": "he says good morning"}).json()
        assert found["spans"] == spans
