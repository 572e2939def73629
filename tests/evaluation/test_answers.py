# ruff: noqa: RUF001
import pytest

from divid.data import Prompts
from divid.evaluation.answers import parse_answer, parse_choice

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


THINGS = ["a kettle", "a ladder", "he does not move", "an umbrella", "$5"]
REJECTED = {
    "Option B does not fit the video. D is correct.": "D",
    "We can rule out option D, which leaves (B).": "B",
    "Choice A is incorrect. I choose C.": "C",
    "The answer is C. Option A is wrong.": "C",
    "Options A and B are wrong, so it must be D.": "D",
    "Eliminating (A), (B) and (C) leaves D.": "D",
    "It is not A but B.": "B",
    "Not (A). (D).": "D",
    "Unlike option A, option B matches.": "B",
    "Option A is impossible. The correct one is B.": "B",
    "I would pick B rather than option A.": "B",
    "(A) is wrong. (B) is right.": "B",
    "Option A suggests a kettle, but there is none. Option B shows what he climbs.": "B",
    "Option A (a kettle) isn't shown; option D is.": "D",
    "The answer is A. Wait, A is wrong. The answer is B.": "B",
    "Option A seems unlikely at first, but the answer is A.": "A",
    "A) a kettle - not shown\nB) a ladder - yes\nD) an umbrella - incorrect": "B",
    "选项A是错误的，答案是D": "D",
    "Option A is wrong.": None,
    "(A) is not correct.": None,
    "(B) a ladder does not appear.": None,
    "Option B, a ladder, never appears.": None,
    "Option D can be ruled out.": None,
    "Option D contradicts the video.": None,
    "Answer A is incorrect.": None,
    "It can't be option B.": None,
    "I would not choose B.": None,
    "I don't think the answer is B.": None,
    "Neither (A) nor (B).": None,
    "Die Antwort A ist falsch.": None,
    "答えはBではありません。": None,
    "(C) he does not move": "C",
    "Option C: he does not move.": "C",
    "C. The man isn't moving at all.": "C",
    "Answer: C. No one moves.": "C",
    "Option B, not a kettle.": "B",
    "Option B is correct because there is no kettle.": "B",
    "Option B, but I am not sure.": "B",
    "The thing that does not appear is option D.": "D",
    "The answer is D. Option D is not in the video.": "D",
}
LATEX = {
    r"\boxed{B}": "B",
    r"He climbs it, so the answer is $\boxed{\text{B}}$.": "B",
    r"The answer is A at first sight. \[ \boxed{\textbf{(D)}\ \text{an umbrella}} \]": "D",
    r"\boxed{\text{a ladder}}": "B",
    r"$\boxed{\mathrm{c}}$": "C",
    "\\boxed{v = A t}\nAnswer: D": "D",
    r"\boxed{\text{Answer: B) the ladder}}": "B",
    r"\boxed{A - B}": None,
    r"\boxed{(A) x + 1}": None,
    r"\boxed{A} or \boxed{B}": None,
    "Answer: $C$": "C",
    "$$D$$": "D",
    r"The answer is \(B\).": "B",
    r"The answer is $\mathbf{B}$": "B",
    "$5": "E",
}
LOWER_CASE = {
    "The answer is b.": "B",
    "the answer is a": "A",
    "The answer is a because it boils.": "A",
    "(d) an umbrella": "D",
    "a) the kettle": "A",
    "b, from 3 to 5 seconds": "B",
    "I choose option d": "D",
    "The answer is b, i.e. the ladder.": "B",
    "The answer is a ladder.": "B",
    "The answer is a or b.": None,
    "The answer is a Ferrari.": None,
    "Answer: a 3-year-old": None,
    "I would choose a cat.": None,
    "a cat sleeps": None,
    "e.g. a cat": None,
}
LANGUAGES = {
    "答案是B。": "B",
    "答案：C": "C",
    "【答案】C": "C",
    "不选A，选B": "B",
    "La respuesta es A porque hierve.": "A",
    "正确答案为（Ｄ）": "D",
    "答案是B选项": "B",
    "答えはBです。": "B",
    "正解：D": "D",
    "정답은 C입니다.": "C",
    "Respuesta: D": "D",
    "La respuesta correcta es la B.": "B",
    "Die Antwort ist C.": "C",
    "La réponse est B.": "B",
    "Réponse : D": "D",
    "La risposta è C.": "C",
    "A resposta é a opção B.": "B",
    "Правильный ответ — D": "D",
    "Het antwoord is B.": "B",
    "答案是A或B": None,
    "Respuesta: a la derecha": None,
}


@pytest.mark.parametrize(("text", "letter"), (REJECTED | LATEX | LOWER_CASE | LANGUAGES).items())
def test_choices_as_models_write_them(text, letter):
    assert parse_choice(text, THINGS) == letter


def test_an_options_words_may_begin_with_a_letter():
    assert parse_choice("The answer is A is on top.", ["B is on top", "A is on top"]) == "B"
