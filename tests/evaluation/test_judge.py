import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from divid.evaluation import Judge, evaluate, load_benchmark
from divid.evaluation.judge import read_verdict
from tests.data.command import run
from tests.data.rows import write_rows
from tests.evaluation.runs import MIXED, parrot

REPLIES = {
    "a puppy": '{"correct": "yes", "score": 4}',
    "a cat": '{"correct": "no", "score": 2}',
    "{question}": "I would rather not say.",
}


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = re.search("Answer to grade: (.*)", request["messages"][0]["content"])[1]
        self.server.asked.append(answer)
        known = answer in REPLIES and self.path == "/v1/chat/completions"
        status, error = self.server.refuse(request) or ((200, None) if known else (400, {"message": "No"}))
        body = {"error": error} if error else {"choices": [self.server.choice(REPLIES[answer])]}
        self.send_response(status)
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.asked, server.refuse = [], lambda request: None
        server.choice = lambda reply: {"message": {"content": reply}}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def judged(server, tmp_path, capsys):
    def score(answers, *options, model="judge"):
        samples = [{"id": n, "video": f"{n}.mp4", "question": "Who?", "answer": "a dog"} for n in range(len(answers))]
        predictions = [{"id": n, "text": answer} for n, answer in enumerate(answers) if answer is not None]
        files = [write_rows(tmp_path / "s.jsonl", *samples), "--predictions", write_rows(tmp_path / "p", *predictions)]
        judge = ["--judge-url", f"http://127.0.0.1:{server.server_port}/v1", "--judge-model", model]
        return run(capsys, "score", *files, *judge, *options, "--json")

    return score


def test_verdicts_are_averaged_and_unreadable_ones_are_not_guessed(judged, server):
    result = judged(["a puppy", "a puppy", "a cat", None, "", "{question}"])
    figures = json.loads(result.out)
    expected = {"Acc": 40, "Score": 2, "missing": 1, "unparsable": 1, "unreadable_verdicts": 1, "judge": "judge"}
    assert {key: figures[key] for key in expected} == expected
    assert "1 of the judge's 4 replies cannot be read" in result.err
    assert sorted(server.asked) == sorted(REPLIES)


def test_no_readable_verdict_gives_no_accuracy(judged):
    assert not {"Acc", "Score"} & json.loads(judged(["{question}", None]).out).keys()


def test_verdicts_are_cached_by_model_and_prompt(judged, server, tmp_path):
    assert judged(["a puppy"]) == judged(["a puppy"])
    assert len(server.asked) == 1
    judged(["a puppy"], model="another")
    judged(
        ["a puppy"],
        "--judge-prompt",
        write_rows(tmp_path / "t", "{question} {reference} {}\nAnswer to grade: {answer}"),
    )
    assert len(server.asked) == 3


def test_a_failing_endpoint_stops_the_run_and_loses_nothing(judged, server):
    result = judged(["a puppy", "refused"], "--judge-workers", 1)
    assert (result.status, result.out) == (2, "")
    assert "the judge 'judge' failed: Error code: 400" in result.err
    assert json.loads(judged(["a puppy"]).out)["Acc"] == 100
    assert server.asked == ["a puppy", "refused"]


def test_a_model_that_takes_other_parameters_is_asked_with_those(judged, server):
    taken = []

    def refuse(request):
        for name in {"max_tokens", "temperature"} & request.keys():
            return 400, {"message": f"'{name}' is not supported with this model.", "param": name}
        taken.append(request["max_completion_tokens"])

    server.refuse = refuse
    result = judged(["a puppy", "a cat"], "--judge-workers", 1, "--judge-tokens", 99)
    assert (json.loads(result.out)["Acc"], taken, len(server.asked)) == (50, [99, 99], 4)
    assert "takes no temperature of 0" in result.err


@pytest.mark.parametrize("code", ["content_filter", "content_policy_violation", "data_inspection_failed"])
def test_a_question_that_a_content_filter_refuses_is_left_out(judged, server, code):
    server.refuse = lambda request: (400, {"message": "No.", "code": code}) if "a cat" in str(request) else None
    result = judged(["a cat", "a puppy"])
    assert [json.loads(result.out)[key] for key in ("Acc", "unreadable_verdicts")] == [100, 1]
    assert "refused by the endpoint's content filter" in result.err


def test_a_rate_limit_is_waited_out_but_an_empty_account_is_not(judged, server):
    server.refuse = lambda _: (429, {"code": "rate_limit_exceeded"}) if len(server.asked) < 6 else None
    assert json.loads(judged(["a puppy"]).out)["Acc"] == 100
    server.refuse = lambda _: (429, {"code": "insufficient_quota", "message": "No credit."})
    result = judged(["a cat"])
    assert (result.status, "No credit" in result.err) == (2, True)


def test_there_is_no_default_endpoint(capsys):
    assert "needs both" in run(capsys, "score", "msvd_qa", "--predictions", "p", "--judge-model", "m").err
    with pytest.raises(ValueError, match="must look like"):
        Judge("", "m")
    with pytest.raises(ValueError, match=r"lacks the blank \{reference\}"):
        Judge("http://127.0.0.1/v1", "m", prompt="{question} {answer}")


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ('```json\n{"correct": true, "score": 5}\n```', (True, 5)),
        ("{'pred': 'no', 'score': 1.5}", (False, 1.5)),
        ("**Correct:** Yes\n**Score:** 4/5", (True, 4)),
        ("Yes, 3", (True, 3)),
        ('<think>"correct": "no"?</think>{"score": "0", "correct": "yes"}', (True, 0)),
        ("Yes", None),
        ("No idea; 3 people are there.", None),
        ('{"correct": "yes", "score": 7}', None),
        ('{"correct": "yes", "score": -1}', None),
        ("Correct: yes. Score: 4/10", None),
        ("Correct: yes. Score: 0-5", None),
        ('{"correct": "yes" or "no", "score": 3}', None),
        ('{"correct": "yes", "score": 5} {"correct": "no", "score": 0}', None),
    ],
)
def test_replies(reply, verdict):
    assert read_verdict(reply) == verdict


def test_a_finished_run_is_judged_without_asking_the_model_again(server, mixed, tmp_path):
    judge, model = Judge(f"http://127.0.0.1:{server.server_port}/v1", "judge"), parrot("a puppy")
    with pytest.raises(ValueError, match="has no free answers to judge"):
        evaluate(load_benchmark(write_rows(mixed, MIXED[0])), tmp_path / "out", model, judge=judge)
    assert not (tmp_path / "out").exists()
    benchmark = load_benchmark(write_rows(mixed, MIXED[1]))
    with pytest.warns(UserWarning, match="only from a judge"):
        assert evaluate(benchmark, tmp_path / "out", model, plots=False).metrics == {"ExactMatch": 0}
    model.model.tower.register_forward_hook(lambda *_: pytest.fail("the video was encoded again"))
    report = evaluate(benchmark, tmp_path / "out", model, judge=judge, plots=False)
    assert report.metrics == {"Acc": 100, "Score": 4, "ExactMatch": 0}


def test_a_reply_in_parts_is_read_without_its_reasoning(judged, server):
    thought = {"type": "reasoning", "text": "correct: no, score: 0"}
    server.choice = lambda reply: {"message": {"content": [thought, {"type": "text", "text": reply[:9]}, reply[9:]]}}
    assert json.loads(judged(["a puppy"]).out)["Score"] == 4


@pytest.mark.parametrize("choice", [{}, {"message": None}, {"message": "yes"}, {"message": {"content": 5}}])
def test_a_reply_with_no_text_is_unreadable(judged, server, choice):
    server.choice = lambda reply: choice
    assert json.loads(judged(["a puppy"]).out)["unreadable_verdicts"] == 1


def test_a_reply_that_is_no_completion_is_one_error(judged, server):
    server.choice = lambda reply: None
    assert "did not answer with a chat completion" in judged(["a puppy"]).err
