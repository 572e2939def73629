import json

import pytest
from pydantic import BaseModel

from divid.inference import VideoModel
from tests import tiny
from tests.data.command import run

SCHEMA = {"type": "object", "required": ["n", "kind"], "additionalProperties": False}
SCHEMA["properties"] = {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "kind": {"enum": ["cat", "狗"]}}


class Seen(BaseModel, extra="forbid"):
    indoors: bool


@pytest.fixture(scope="module")
def video():
    return VideoModel(*tiny.build()).open(tiny.clip())


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 3.0}, {"num_beams": 3}], ids=str)
def test_even_a_random_model_obeys_the_schema(video, options):
    for answer in video.ask_many(["Who?", "What is there?", "1"], schema=SCHEMA, **options):
        value = json.loads(answer.text)
        assert list(value) == ["n", "kind"] and 0 <= value["n"] <= 99 and value["kind"] in ("cat", "狗")
        assert not answer.truncated


def test_a_pydantic_model_is_a_schema_in_a_chat_too(video):
    chat = video.chat()
    assert all(isinstance(Seen.model_validate_json(chat.ask(text, schema=Seen).text).indoors, bool) for text in "ab")


def test_a_schema_that_cannot_be_enforced_is_refused(video):
    with pytest.raises(ValueError, match="cannot be enforced"):
        video.ask("Who?", schema={"type": "array", "uniqueItems": True})


def test_the_command_takes_a_file(tmp_path, capsys):
    from divid.video.write import write_video

    write_video(clip := tmp_path / "a.mp4", tiny.clip().frames, 1)
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    model = tiny.save(tmp_path / "m")
    capsys.readouterr()
    result = run(capsys, "ask", clip, "Who?", "--schema", tmp_path / "s.json", "--model", model)
    assert list(json.loads(result.out)) == ["n", "kind"]
