"""Whisper with its products in int8, on the kernels that the vision tower and the LLM use on a CPU."""

from typing import Any

from torch import Tensor, nn

from divid.ops import int8, int8_llm


def quantise(whisper: Any) -> None:
    """Replace the encoder's layers and the decoder's products in place. The model then serves for inference alone."""
    encoder = whisper.model.encoder
    encoder.layers = nn.ModuleList(_EncoderLayer(layer, whisper.config) for layer in encoder.layers)
    for path in [path for path, module in whisper.named_modules() if isinstance(module, nn.Linear)]:
        whisper.set_submodule(path, _Linear(whisper.get_submodule(path)))


class _EncoderLayer(nn.Module):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        attention = layer.self_attn
        self._block = int8.Block(
            norm1=layer.self_attn_layer_norm,
            qkv=[attention.q_proj, attention.k_proj, attention.v_proj],
            out=attention.out_proj,
            norm2=layer.final_layer_norm,
            fc1=layer.fc1,
            fc2=layer.fc2,
            heads=config.encoder_attention_heads,
            activation=config.activation_function,
        )

    def forward(self, hidden: Tensor, *mask: Any, **options: Any) -> Tensor:
        """Whisper's encoder masks nothing."""
        return self._block(hidden.contiguous())


class _Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight = int8_llm.Weight(int8.quantize([linear.weight]), linear.bias, *linear.weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        return int8_llm.products(x, [self._weight])[0]
