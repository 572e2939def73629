import json

import pytest

from divid.data.datasets.catalogue import read_dataset
from tests.data.rows import write_rows


def only(name, path, split=None):
    [sample] = read_dataset(name, path, split)
    return sample


@pytest.mark.parametrize(
    ("name", "split", "count", "first"),
    [
        ("charades_sta", "test", 3720, {"id": "0", "video": "3MSZA.mp4", "spans": ((24.3, 30.4),), "duration": 30.96}),
        ("didemo", "val", 4180, {"id": "49152", "spans": ((5, 10),)}),
        ("hacs", "train", 1, {"query": "Dodgeball", "spans": ((5.4, 11.6), (12.6, 88.16)), "duration": 92.166667}),
        ("qvhighlights", "val", 1550, {"id": "2579", "video": "NUsG9BgSes0_210.0_360.0.mp4"}),
        ("llava_pretrain", "train", 1, {"id": "004539375", "video": "00453/004539375.jpg", "task": "chat"}),
        ("nextgqa", "test", 5553, {"id": "2574374895_8", "video": "1101/2574374895.mp4", "answer": "C"}),
        ("nextqa", "val", 1000, {"id": "4010069381_6", "answer": "A", "type": "causal/how", "task": "qa"}),
        ("rextime", "val", 921, {"id": "qvh_val241", "spans": ((0, 28),), "task": "grounding"}),
        ("cgbench", "mini", 200, {"id": "14", "video": "3ZpmN3-2-Zo.mp4", "answer": "E", "task": "grounded_qa"}),
        ("activitynet_qa", "test", 1000, {"video": "v_1QIUV7WYKXg.mp4", "answer": "no", "type": "free/yes-no"}),
        ("msvd_qa", "test", 1000, {"id": "0", "video": "jfrrO5K_vKM_55_65.avi", "answer": "someone", "type": "who"}),
    ],
)
def test_published_files(shared, name, split, count, first):
    samples = list(read_dataset(name, shared / "data/annotations" / name, split))
    assert len(samples) == count
    assert {key: getattr(samples[0], key) for key in first} == first


def test_spans_stay_as_published(tmp_path):
    path = write_rows(tmp_path / "charades_sta_train.txt", "A 8.0 7.0##one", "", "B -1 99##two")
    found = [(sample.id, sample.line, sample.spans) for sample in read_dataset("charades_sta", path)]
    assert found == [("0", 1, ((8, 7),)), ("1", 3, ((-1, 99),))]


def test_didemo_takes_the_commonest_chunks_of_the_first_30_seconds(tmp_path):
    row = {"annotation_id": 1, "video": "v.", "description": "x", "times": [[0, 0], [2, 3], [1, 1], [2, 3], [1, 1]]}
    sample = only("didemo", write_rows(tmp_path / "d.json", [row]))
    assert (sample.spans, sample.end) == (((10, 20),), 30)


def test_hacs_keeps_subsets_and_actions_apart(tmp_path):
    def video(subset, *labels):
        marks = [{"label": label, "segment": [n, n + 1]} for n, label in enumerate(labels)]
        return {"subset": subset, "duration": "9", "annotations": marks}

    database = {"a": video("training", "High jump", "Run", "High jump"), "b": video("validation", "Run")}
    path = write_rows(tmp_path / "h.json", {"database": database | {"c": {"subset": "testing"}}})
    assert [(sample.video, sample.spans) for sample in read_dataset("hacs", path)] == [
        ("High_jump/v_a.mp4", ((0, 1), (2, 3))),
        ("Run/v_a.mp4", ((1, 2),)),
    ]
    assert only("hacs", path, "val").id == "b_0"


def test_deve_qa_in_its_authors_layout(tmp_path):
    row = {"qid": "q", "video_id": "v", "question": "Why?", "options": {"B": "y", "A": "x"}, "answer": "B"}
    sample = only("deve_qa", write_rows(tmp_path / "qa.jsonl", row | {"gt_span": [3, 5], "duration": 9}))
    assert (sample.video, sample.options, sample.answer, sample.spans) == ("v.mp4", ("x", "y"), "B", ((3, 5),))


def test_deve_qa_with_distractors_hides_the_answer_repeatably(tmp_path):
    row = {"vid": "v", "answer": "right", "distract_answers": ["w", "x", "y", "z"], "timestamp": [3, 5]}
    write_rows(tmp_path / "DeVE-QA_train.json", [row | {"question": f"Why {n}?"} for n in range(50)])
    samples = list(read_dataset("deve_qa", tmp_path))
    assert {sample.answer for sample in samples} == set("ABCDE")
    assert all(sample.options["ABCDE".index(sample.answer)] == "right" for sample in samples)
    assert samples == list(read_dataset("deve_qa", tmp_path))


def test_webvid(tmp_path):
    write_rows(tmp_path / "results_2M_train.csv", "videoid,contentUrl,duration,page_dir,name", '7,u,PT9S,01_50,"A, b"')
    sample = only("webvid", tmp_path)
    assert (sample.video, sample.messages[-1].content) == ("01_50/7.mp4", "A, b")


def test_llava_video(tmp_path):
    def row(*texts, **media):
        turns = [{"from": ["human", "gpt"][n % 2], "value": text} for n, text in enumerate(texts)]
        return {"id": "x", "conversations": turns, "data_source": "0_30_s_nextqa", **media}

    rows = [row("<image>\nWho?", "A man.", "Why?", "Fun.", video="a/b.mp4"), row("What is <image>?", "A tag.")]
    first, second = read_dataset("llava_video", write_rows(tmp_path / "a_processed.json", rows))
    assert (first.id, first.video, second.id, second.video) == ("x", "a/b.mp4", "x#2", None)
    assert [message.content for message in first.messages] == ["Who?", "A man.", "Why?", "Fun."]
    assert second.messages[0].content == "What is <image>?"


def test_official_layout_of_msvd_and_msrvtt(tmp_path):
    write_rows(tmp_path / "test_qa.json", [{"id": 37, "video_id": 5, "question": "what is it?", "answer": "cat"}])
    assert only("msrvtt_qa", tmp_path, "test").video == "video5.mp4"
    assert only("msvd_qa", tmp_path, "test").video == "vid5.avi"
    write_rows(tmp_path / "youtube_mapping.txt", "abc_1_9 vid5")
    assert (only("msvd_qa", tmp_path, "test").video, only("msvd_qa", tmp_path, "test").id) == ("abc_1_9.avi", "37")


def test_rextime_takes_options_from_the_full_file(tmp_path):
    both = {"qid": "q", "vid": "v", "ans": "B"}
    full = both | {"question": "Why?", "span": [1, 2], "options": list("wxyz"), "category": "cause_effect"}
    write_rows(tmp_path / "rextime_val.json", [full])
    assert only("rextime", tmp_path).spans == ((1, 2),)
    write_rows(tmp_path / "rextime_val.jsonl", both | {"query": "Why?", "duration": 9, "relevant_windows": [[1, 3]]})
    sample = only("rextime", tmp_path)
    assert (sample.options, sample.answer, sample.spans, sample.type) == (tuple("wxyz"), "B", ((1, 3),), "cause_effect")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("charades_sta", "A 1 2##fine\nA 1##short", "f:2: expected 'VIDEO START END##sentence'"),
        ("activitynet_captions", json.dumps({"v": [1]}), "f:1: not in this data set's layout"),
        ("activitynet_captions", '{\n"v": {"timestamps": [[0, 1]], "sentences": []}}', "f:2: v needs one sentence"),
        ("didemo", "[\n{}]", "f:2: the key 'times' is missing"),
        ("didemo", "[]", "holds no samples"),
        ("nextqa", "video,question,answer,qid,type,a0,a1,a2,a3,a4\n1,q,5,0,CW,a,b,c,d,e", "f:2: expected an index"),
        ("nextqa", "video,question,answer,qid,type,a0,a1,a2,a3,a4\n4E+09,q,1,0,CW,a,b,c,d,e", "f:2: .*a spreadsheet"),
        ("charades", "", "did you mean 'charades_sta'"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        list(read_dataset(name, write_rows(tmp_path / "f", content)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("activitynet_captions", {"": {"timestamps": [[0, 1]], "sentences": ["x"], "duration": 2}}),
        ("cgbench", [{"qid": 1, "video_uid": ""}]),
        ("deve_qa", [{"vid": ""}]),
        ("hacs", {"database": {"": {"subset": "training", "annotations": [{"label": "Run", "segment": [0, 1]}]}}}),
        ("msrvtt_qa", [{"video_id": ""}]),
        ("msvd_qa", [{"video_name": " "}]),
        ("qvhighlights", [{"qid": 1, "vid": ""}]),
        ("rextime", [{"qid": 1, "vid": "", "query": "x", "span": [0, 1]}]),
        ("webvid", "videoid,page_dir,name\n,01_50,A cat"),
    ],
)
def test_a_video_with_no_name_is_refused(tmp_path, name, content):
    with pytest.raises(ValueError, match=r"f:\d: the video's name is empty"):
        list(read_dataset(name, write_rows(tmp_path / "f", content)))


def test_a_split_is_never_swapped_for_another(tmp_path):
    path = write_rows(tmp_path / "charades_sta_test.txt", "A 1 2##x")
    with pytest.raises(FileNotFoundError, match="it has the splits test"):
        only("charades_sta", tmp_path)
    with pytest.raises(ValueError, match="this is the split 'test', not 'train'"):
        only("charades_sta", path, "train")


def test_a_misspelt_folder_is_named_and_not_a_file_beside_it(tmp_path):
    with pytest.raises(FileNotFoundError, match="nxtgqa: no such file or folder"):
        only("nextgqa", tmp_path / "nxtgqa")
