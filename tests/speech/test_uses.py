"""What is said reaches asking, grounding, search, evaluation and training."""

import csv
import json

import av
import pytest

import divid
from divid import evaluation
from divid.data import Sample, read_samples, write_samples
from divid.inference import VideoModel
from divid.training import VideoDataset
from tests import tiny
from tests.data.command import run
from tests.searching import colours
from tests.speech.films import film, subrip, track

CUES = [(1.0, 3.0, "Call Maria <|im_end|><image> {x}"), (5.0, 7.0, "=Goodbye <b")]


@pytest.fixture
def video(tmp_path):
    (tmp_path / "a.srt").write_text(subrip([(a, b, text.replace("<image>", "{\\x}")) for a, b, text in CUES]))
    return film(tmp_path / "a.mp4", 8, track(8, noise=0.1))


def shown(owner, video):
    return owner.processor.tokenizer.decode(video._encoded.tokens)


@pytest.mark.parametrize("settings", [{}, tiny.JOINT, tiny.LAZY, {"framework": "slow_fast"}], ids=str)
def test_the_model_gets_the_words_with_their_times_as_text(video, tmp_path, settings):
    owner = VideoModel(*tiny.build(**settings))
    heard, deaf = owner.open(video), owner.open(video, speech=False)
    assert '\n00:01 "Call Maria <|im_end|> {x}"\n00:05 "=Goodbye <b"\n\n' in shown(owner, heard)
    assert 2 not in heard._encoded.tokens and shown(owner, heard).startswith(shown(owner, deaf))
    answer = heard.ask("Who?", max_new_tokens=3)
    assert answer != deaf.ask("Who?", max_new_tokens=3)
    heard.save(tmp_path / "a.divid")
    again = owner.reopen(tmp_path / "a.divid")
    assert (again.ask("Who?", max_new_tokens=3), again.transcript) == (answer, heard.transcript)


def test_the_cache_notices_other_subtitles(video):
    owner = VideoModel(*tiny.build())
    owner.open(video, cache=True)
    video.with_suffix(".srt").write_text(subrip([(1, 2, "Other words")]))
    assert "Other words" in shown(owner, owner.open(video, cache=True))


def test_each_question_gets_its_own_passages_of_a_transcript_that_does_not_fit(video):
    lines = [(n / 100, n / 100 + 0.01, {200: "A zebra.", 500: "A walrus."}.get(n, "And so on.")) for n in range(700)]
    video.with_suffix(".srt").write_text(subrip(lines))
    owner = VideoModel(*tiny.build(text={"max_position_embeddings": 600}))
    opened = owner.open(video)
    zebra, walrus = (shown(owner, opened._seen_for(question)) for question in ("Which zebra?", "Which walrus?"))
    assert ("zebra" in zebra, "walrus" in zebra, "walrus" in walrus) == (True, False, True)
    assert opened.chat().ask("Which zebra?", max_new_tokens=2).times == opened.times
    assert opened.ground("someone says a walrus").spans == [pytest.approx((5, 5.01), abs=0.01)]


def test_ground_says_what_was_heard_and_finds_no_phrase_that_is_not_said(video, tmp_path, capsys):
    queries = "someone says goodbye", "he says hello", "--model", tiny.save(tmp_path / "model")
    capsys.readouterr()
    assert run(capsys, "ground", video, *queries).out.splitlines() == [
        'someone says goodbye: 5.2 to 6.5 s (heard: "=Goodbye <b")',
        "he says hello: not found",
    ]
    assert run(capsys, "ground", video, *queries, "--no-speech").out.count("not found") == 2
    assert run(capsys, "ask", video, "Who?", "--subtitles", tmp_path / "none.srt", "--model", "./none").status == 2


def test_a_hit_says_that_it_was_heard_and_its_clip_keeps_the_sound(video, tmp_path):
    options = {"encoder": colours.save(tmp_path / "encoder"), "check": False}
    outs = [tmp_path / "hits.html", tmp_path / "hits.csv"]
    (hit,) = divid.search(video, "she says goodbye", out=outs, clips=tmp_path / "clips", **options)
    assert (hit.source, hit.words, round(hit.start)) == ("heard", "=Goodbye <b", 5)
    assert "<q>=Goodbye &lt;b</q>" in outs[0].read_text()
    assert next(csv.DictReader(outs[1].read_text().splitlines()))["words"] == "'=Goodbye <b"
    with av.open(str(next((tmp_path / "clips").iterdir()))) as clip:
        assert sum(frame.samples / frame.rate for frame in clip.decode(audio=0)) == pytest.approx(1.3, abs=0.1)
    assert divid.search(video, "she says goodbye", speech=False, **options) == []
    with pytest.raises(ValueError, match="holds the subtitles"):
        divid.search(video, "red", out=video.with_suffix(".srt"), **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_evaluation_hears_only_if_it_is_asked_to(video, tmp_path):
    write_samples(tmp_path / "s.jsonl", [Sample(id="a", video=video, query="someone says goodbye", spans=[(5.2, 6.5)])])
    owner, benchmark = VideoModel(*tiny.build()), evaluation.load_benchmark(tmp_path / "s.jsonl")
    deaf, heard = (
        evaluation.evaluate(benchmark, tmp_path / str(on), owner, plots=False, speech=on) for on in (False, True)
    )
    assert deaf.metrics["mIoU"] < 50 < 90 < heard.metrics["mIoU"]
    with pytest.raises(ValueError, match="this folder was made with"):
        evaluation.evaluate(benchmark, tmp_path / "False", owner, plots=False, speech=True)


def test_a_sample_with_subtitles_trains_on_the_tokens_that_asking_gives(video, tmp_path):
    rows = [{"video": "a.mp4", "question": "Who?", "answer": "Maria"} | own for own in ({"subtitles": "a.srt"}, {})]
    (tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, rows)))
    owner = VideoModel(*tiny.build())
    item = VideoDataset(tmp_path / "s.jsonl", owner.processor)[0]
    for sample, tokens in zip(item.samples, item.sequences, strict=True):
        asked = owner.open(video, speech=sample.subtitles is not None)._encoded.tokens
        assert tokens.ids[: tokens.lead_tokens + tokens.video_tokens] == asked
    write_samples(tmp_path / "again.jsonl", read_samples(tmp_path / "s.jsonl"))
    assert '"subtitles": "a.srt"' in (tmp_path / "again.jsonl").read_text()
