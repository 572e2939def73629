import pytest

from divid.data import Prompts
from divid.evaluation._answers import parse_answer, parse_choice

OPTIONS = ["a man", "a dog", "3", "Plan A", "red"]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        (" b.", "B"),
        ("(B) a dog", "B"),
        ("B) a dog", "B"),
        ("B: a dog", "B"),
        ("**B**", "B"),
        ("B, from 3 to 5 seconds", "B"),
        ("A from 3 to 5 seconds", "A"),
        ("Answer: C", "C"),
        ("The answer is A because he walks in.", "A"),
        ("The correct answer is (D), not (A).", "D"),
        ("The answer is option B, as seen from 7.5 to 12 seconds.", "B"),
        ('```json\n{"result": "E"}\n```', "E"),
        ("<think>Is it (A)?</think><answer>B</answer>", "B"),
        ("A man walks in, so I choose B.", "B"),
        ("From 3 to 5 seconds. B", "B"),
        ("A dog.", "B"),
        ("The answer is a dog.", "B"),
        ("Answer: A dog", "B"),
        ("red\nFrom 3.0 to 5.0 seconds.", "E"),
        ("Plan A", "D"),
        ("3", "C"),
        ("1", None),
        ("F", None),
        ("", None),
        ("A cat sleeps.", None),
        ("I cannot tell.", None),
        ("The answer is A or B.", None),
        ("Either (A) or (B).", None),
        ("A, B", None),
        ("(A) a man\n(B) a dog", None),
        ("From 3 to 5 seconds.", None),
    ],
)
def test_choices(text, letter):
    assert parse_choice(text, OPTIONS) == letter


@pytest.mark.parametrize("spans", [[], [(1, 2), (5, 8)]])
def test_what_we_write_we_read(spans):
    for letter in "ABCDEFGHI":
        assert parse_choice(Prompts().answer_question(letter, spans), list("123456789")) == letter
    assert parse_answer(Prompts().answer_question("a\ndog", spans), grounded=bool(spans)) == "a\ndog"
