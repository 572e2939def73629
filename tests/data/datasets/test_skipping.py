"""`--skip-bad` gets past a record that a reader rejects, and conversion keeps every file that a chat shows."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from divid.data import read_samples
from divid.data.checking import check_samples
from divid.data.datasets.catalogue import read_dataset
from divid.data.datasets.convert import convert
from divid.video import read_frames
from divid.video.fingerprint import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:.*have no duration")


def chat(question="Who?", **fields):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "He."}], **fields}


def around(make, bad):
    return json.dumps([make(1), bad, make(3)])


def entries(make, bad):
    return {"a": make, "b": bad, "c": make}


NEXT = "video,question,answer,qid,type,a0,a1,a2,a3,a4\n1,q,0,1,CW,a,b,c,d,e\n{}\n3,q,0,1,CW,a,b,c,d,e\n"
CAPTIONS = {"duration": 9, "timestamps": [[0, 1]], "sentences": ["s"]}
HACS = {"subset": "training", "duration": 9, "annotations": [{"label": "l", "segment": [0, 1]}]}
DEVE = {"video_id": "v", "question": "q", "options": ["2", "1"], "answer": "A", "gt_span": [0, 1]}
DIDEMO = {"video": "v", "description": "d", "times": [[0, 1]]}
MOMENT = {"vid": "v", "duration": 9, "query": "q", "relevant_windows": [0, 1]}
PUBLISHED = [
    ("webvid", "videoid,name,page_dir\n1,a,p\n2,cut\n3,c,p\n"),
    ("webvid", "videoid,name,page_dir\n1,a,p\n1.06E+09,b,p\n3,c,p\n"),
    ("charades_sta", "A 1 2##a\nB 1##b\nC 1 2##c\n"),
    ("llava_video", around(lambda n: chat(id=n), {"id": 2})),
    ("llava_video", around(lambda n: chat(id=n), None)),
    ("llava_video", f"{json.dumps(chat())}\n{{broken\n{json.dumps(chat())}\n"),
    ("activitynet_captions", json.dumps(entries(CAPTIONS, CAPTIONS | {"sentences": []}))),
    ("hacs", json.dumps({"database": entries(HACS, HACS | {"annotations": 3})})),
    (
        "didemo",
        around(lambda n: DIDEMO | {"annotation_id": n}, {"times": []}),
    ),
    (
        "qvhighlights",
        around(lambda n: MOMENT | {"qid": n}, {}),
    ),
    ("nextqa", NEXT.format("2,q,0,1,XX,a,b,c,d,e")),
    ("nextqa", NEXT.format("2,q,7,1,CW,a,b,c,d,e")),
    ("deve_qa", around(lambda n: DEVE, DEVE | {"answer": 1})),
    ("msvd_qa", around(lambda n: {"video_id": n, "question": "q", "answer": "a"}, {"question": "q"})),
]


@pytest.mark.parametrize(("dataset", "text"), PUBLISHED, ids=[name for name, _ in PUBLISHED])
def test_the_records_after_a_bad_one_are_converted(tmp_path, dataset, text):
    (path := tmp_path / "published").write_text(text)
    with pytest.raises(ValueError, match=r"published:\d: "):
        convert(dataset, path, tmp_path / "out.jsonl")
    with pytest.warns(UserWarning, match=r"published:\d: .*; left out"):
        done = convert(dataset, path, tmp_path / "out.jsonl", skip_bad=True)
    assert (done.written, done.left_out, len(read_samples(tmp_path / "out.jsonl"))) == (2, 1, 2)


def converted(tmp_path, row):
    (tmp_path / "rows.json").write_text(json.dumps([row]))
    (sample,) = read_dataset("llava_video", tmp_path / "rows.json")
    return sample


@pytest.mark.parametrize(
    ("media", "source"),
    [
        ({"videos": ["a.mp4"]}, "a.mp4"),
        ({"images": "a.jpg", "videos": []}, "a.jpg"),
        ({"videos": ["a.mp4", "b.mp4"]}, [{"path": "a.mp4"}, {"path": "b.mp4"}]),
        ({"image": ["a.jpg", "b.jpg"]}, [{"path": "a.jpg", "end": 1}, {"path": "b.jpg", "end": 1}]),
        ({"video": "a.mp4", "images": ["b.jpg"]}, [{"path": "a.mp4"}, {"path": "b.jpg", "end": 1}]),
    ],
)
def test_a_chat_keeps_all_its_files(tmp_path, media, source):
    sample = converted(tmp_path, chat("<video><image>Who?", **media))
    assert (sample.source, sample.messages[0].content) == (source, "Who?")


def test_sharegpts_other_layout_and_its_system_message_are_read(tmp_path):
    turns = [{"role": "user", "content": "<video>Who?"}, {"role": "assistant", "content": "He."}]
    sample = converted(tmp_path, {"messages": turns, "videos": ["a.mp4"], "system": "Be brief."})
    assert [message.content for message in sample.messages] == ["Be brief.", "Who?", "He."]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<video>Who?", clip="a.mp4"), "has no file under video, videos"),
        (chat(audios=["a.wav"]), 'it has "audios"'),
        ({"conversations": chat("<image>")["conversations"] * 2, "images": ["a.jpg", "b.jpg"]}, 'one of its "images"'),
    ],
)
def test_what_a_sample_cannot_show_is_refused(tmp_path, row, message):
    with pytest.raises(ValueError, match=f"rows.json:1: .*{re.escape(message)}"):
        converted(tmp_path, row)


def test_llava_videos_folders_of_frames_play_at_two_a_second(tmp_path):
    (folder := tmp_path / "shareVideoGPTV/v_a-Scene-001").mkdir(parents=True)
    for index in range(4):
        Image.new("RGB", (16, 16)).save(folder / f"c01_{index:04}.jpeg")
    converted(tmp_path, chat("<image>\nWho?", video="shareVideoGPTV/v_a-Scene-001"))
    convert("llava_video", tmp_path / "rows.json", tmp_path / "out.jsonl", videos=tmp_path)
    assert check_samples(tmp_path / "out.jsonl") == (1, [])
    (sample,) = read_samples(tmp_path / "out.jsonl")
    np.testing.assert_array_equal(read_frames(sample.source, 8).times, [0, 0.5, 1, 1.5])
    assert fingerprint(sample.source) != fingerprint([{"path": folder, "fps": 3}])
    (folder / "times.json").write_text('{"fps": 4}')
    assert read_frames(sample.source, 8).duration == 1


def test_a_part_with_no_rate_has_the_form_that_stored_evaluations_hashed(tmp_path):
    dumped = converted(tmp_path, chat(videos=["a.mp4", "b.mp4"])).model_dump_json()
    assert '"video":[{"start":null,"end":null,"path":"a.mp4"},' in dumped
