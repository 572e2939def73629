"""The log-probabilities that TRL asks of a model with `fused_lm_head=True`.

TRL computes them from a backbone's hidden state at every column. Divid keeps none for a video's tokens, which its
sequences share. So TRL's own head, which never holds all logits at once, gets only the states that predict a label.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from divid.extras import require
from divid.model.batch import IGNORED

require("trl", extra="trl", purpose="Training with TRL")

from trl.trainer.utils import add_fused_lm_head  # noqa: E402


def add_head(model: PreTrainedModel, autocast: Callable[[], AbstractContextManager[Any]], **options: Any) -> None:
    """Put this in place of what `add_fused_lm_head(model, **options)` did to the model's `forward`."""

    @wraps(type(model).forward)
    def forward(self: Any, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return type(self).forward(self, *args, **inputs)
        with autocast():
            return _score(self, options, **inputs)

    vars(model).pop("_original_forward", None)  # Or accelerate would bring TRL's back.
    model.forward = MethodType(forward, model)


class _Head:
    """All that TRL's head needs of a model. Its backbone returns the rows that it is given."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.config, self.get_output_embeddings = model.config, model.get_output_embeddings

    def base_model(self, rows: Tensor, use_cache: bool) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=rows)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def _score(model: PreTrainedModel, options: dict[str, Any], labels: Tensor, **inputs: Any) -> Any:
    """TRL's figures for each token, [batch, length - 1], with zeros where the next token has no label."""
    labelled = labels != IGNORED
    if (voters := inputs.get("voter_mask")) is not None and (labelled & voters.to(labels.device).bool()).any():
        raise ValueError(f"a label is on a voter; that would leak it through the keyframes, so set it to {IGNORED}")
    sequences, columns = labelled[:, 1:].nonzero(as_tuple=True)
    first = int(columns.min()) if len(columns) else labels.shape[1] - 1
    hidden = _last_hidden(model, labels.shape[1] - first, inputs)
    rows = hidden[sequences.to(hidden.device), columns.to(hidden.device) - first]

    add_fused_lm_head(head := _Head(model), **options)
    output = head.forward(rows[None], fused_lm_head=True, shift_labels=labels[sequences, columns + 1][None])
    for name, value in list(output.items()):
        if value.ndim:
            places = sequences.to(value.device), columns.to(value.device)
            output[name] = torch.index_put(value.new_zeros(labelled[:, 1:].shape), places, value[0])
    return output


def _last_hidden(model: PreTrainedModel, columns: int, inputs: dict[str, Any]) -> Tensor:
    """What the model gives its own head for the last `columns`."""
    own, model.lm_head = model.lm_head, nn.Identity()
    try:
        return type(model).forward(model, **inputs | {"logits_to_keep": columns, "return_dict": True}).logits
    finally:
        model.lm_head = own
