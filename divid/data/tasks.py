"""The paper's tasks as chat messages, and one task's sample recast as another's."""

from typing import Any, get_args

from divid.data.prompts import Prompts
from divid.data.samples import Sample, Task
from divid.data.values import choose


def to_messages(sample: Sample, prompts: Prompts) -> list[dict[str, str]]:
    """The sample as a chat with no video in it. The last message is the answer: drop it to get the prompt."""
    if sample.query is not None:
        asked, answer = prompts.ask_grounding(sample.query), prompts.answer_grounding(sample.spans)
    elif sample.caption is not None:
        asked, answer = prompts.ask_caption(sample.spans, detailed=sample.detailed), sample.caption
    elif sample.question is not None and sample.answer is not None:
        asked = prompts.ask_question(sample.question, sample.options, grounded=bool(sample.spans))
        answer = prompts.answer_question(sample.answer, sample.spans)
    else:
        return [{"role": message.role, "content": message.content} for message in sample.messages]
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def recast(sample: Sample, task: str) -> Sample:
    """The sample as another task, with the same id, video and place in its file.

    A query and a caption can stand for each other. A grounded question can be a query, as the paper has it for
    DeVE-QA, a plain question, or a caption made of the question and its answer.
    """
    if choose(task, get_args(Task), "task") == sample.task:
        return sample
    cleared: dict[str, Any] = dict.fromkeys(["query", "caption", "question", "answer"])
    cleared |= {"options": (), "detailed": False}
    if task == "grounding" and sample.spans:
        return sample.model_copy(update=cleared | {"query": sample.caption or sample.question})
    if task == "captioning" and sample.spans:
        return sample.model_copy(update=cleared | {"caption": sample.query or _statement(sample)})
    if task == "qa" and sample.question is not None:
        return sample.model_copy(update={"spans": ()})
    raise ValueError(f"{sample.where}: a {sample.task} sample lacks what the task {task} needs")


def _statement(sample: Sample) -> str:
    assert sample.answer is not None
    answer = sample.options[ord(sample.answer) - ord("A")] if sample.options else sample.answer
    return f"{sample.question} {answer}"
