"""The questions that a lesson asks. None needs a known answer, since the teacher gives it."""

import random
from dataclasses import dataclass
from typing import Literal

from divid.data.prompts import Prompts

Kind = Literal["whole", "open", "detail", "order"]

COLOURS = ("yellow", "red", "blue", "green", "white", "orange", "pink", "purple")
NAME_IT = "What is the main object here? Answer with one or two words."

_WHOLE = (
    "What is happening in this video?",
    "Summarize the video.",
    "Describe this clip in detail.",
    "Describe the scene.",
    "What is this video about?",
    "Where does this take place?",
    "What is the setting?",
    "Write a caption for the video.",
    "Tell me what you see.",
    "Describe the events in order.",
    "What actions take place?",
    "What changes over time?",
    "How does the camera move?",
    "What is the mood of the video?",
    "Explain what is going on.",
)
_OPEN = (
    "How does the video begin?",
    "How does the video end?",
    "What happens in the middle?",
    "What happens last?",
    "What happens first, and what happens next?",
    "List the things in the video.",
    "Which objects are visible?",
    "What is in the background?",
    "What is in the foreground?",
    "Who is in the video?",
    "How many people are there?",
    "What is the person doing?",
    "What are they wearing?",
    "What is the person holding?",
    "Describe each step that the person takes.",
    "What is moving?",
    "In which direction do things move?",
    "Does anything enter or leave the scene?",
    "Is there any text? What does it say?",
    "Which colours stand out?",
    "What is on the left?",
    "What is on the right side of the picture?",
    "What time of day is it?",
    "Is anything unusual?",
    "Are there any vehicles or animals?",
    "What might happen next?",
)
_CHOICES = {
    "Where is this filmed?": ("In a kitchen", "In a street", "In nature", "In a hall", "In an office", "In a bedroom"),
    "How many people appear?": ("None", "One", "Two", "Three", "More than three"),
    "What does the camera do?": ("It stays still", "It pans", "It zooms in", "It zooms out", "It cuts between scenes"),
    "What is the main activity?": ("Cooking", "Walking", "Talking", "Playing", "Working", "Riding", "Resting"),
    "What is seen at the end?": ("A person", "An empty place", "Food", "A vehicle", "An animal", "Text", "Hands"),
    "What is seen at the start?": ("A person", "An empty place", "Food", "A vehicle", "An animal", "Text", "Hands"),
    "Which way does the subject move?": ("To the left", "To the right", "Closer", "Away", "It does not move"),
    "Which colour is most common?": tuple(map(str.capitalize, (*COLOURS, "grey", "brown", "black"))),
}
_OF_A_SIGN = (
    "What does the {} say?",
    "Which word is on the {}?",
    "Read the {}.",
    "What is written on the {}?",
    "What text can you see on the {}?",
)
_OF_A_THING = (
    "What colour is the {}?",
    "Describe the {}.",
    "Where is the {}?",
    "What does the {} look like?",
    "Does the {} appear at any time?",
    "What is next to the {}?",
)


@dataclass(frozen=True)
class Question:
    """`decisive` has a run of frames for each brief thing that it asks about.

    No frame stands out for a question about the "whole" video. For an "open" one, nobody knows whether any does.
    """

    text: str
    kind: Kind
    decisive: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Insert:
    """Something that was put into a few frames."""

    name: str
    frames: tuple[int, ...]
    is_sign: bool = False


def questions_for(inserts: list[Insert], prompts: Prompts, rng: random.Random) -> list[Question]:
    """Ordinary questions, and one about each insert and about their order."""
    ordinary = 4 if inserts else 8
    questions = [Question(text, "whole") for text in rng.sample((prompts.neutral, *_WHOLE), ordinary // 2)]
    questions += [Question(text, "open") for text in rng.sample(_OPEN, ordinary // 2)]
    for text in rng.sample(list(_CHOICES), 2):
        questions.append(Question(prompts.ask_question(text, rng.sample(_CHOICES[text], 4)), "open"))
    questions += [question for insert in inserts for question in _about(insert, 1, rng)]
    if len(inserts) > 1:
        pair = rng.sample(inserts, 2)
        text = prompts.ask_question(f"Which appears {rng.choice(('first', 'last'))}?", [f"The {i.name}" for i in pair])
        questions.append(Question(text, "order", tuple(insert.frames for insert in pair)))
    return questions


def drill_questions(inserts: list[Insert], rng: random.Random) -> list[Question]:
    """Those for which it is known which frames should stand out."""
    whole = [Question(text, "whole") for text in rng.sample(_WHOLE, 2)]
    return whole + [question for insert in inserts for question in _about(insert, 2, rng)]


def _about(insert: Insert, count: int, rng: random.Random) -> list[Question]:
    wordings = rng.sample(_OF_A_SIGN if insert.is_sign else _OF_A_THING, count)
    return [Question(wording.format(insert.name), "detail", (insert.frames,)) for wording in wordings]
