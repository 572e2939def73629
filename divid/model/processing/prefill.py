"""A conversation whose last answer has only begun, for the model to continue."""

from collections.abc import Sequence
from dataclasses import replace

from divid.model.processing.messages import Dialogue
from divid.model.processing.script import Script
from divid.model.processing.tokens import Tokens


def prefilled(script: Script, dialogue: Dialogue, times: Sequence[float] | None, prompt: bool) -> Tokens:
    """As `Script.dialogue`, without the tokens that end the last answer."""
    if prompt or len(dialogue.texts) % 2:
        raise ValueError(
            "continue_final_message needs a conversation that ends with the assistant, and no add_generation_prompt"
        )
    tokens = script.dialogue(replace(dialogue, texts=dialogue.texts[:-1]), times, True)
    tokens.add(script.answer(dialogue.texts[-1]), labelled=True)
    return tokens
