"""Export a SmolVLM2 for `rival.py`: `python -m benchmarks.openvino.export MODEL VIDEO FOLDER`.

The tower gets int8 weights and activations, calibrated on the video. The LLM gets int8 weights, and keeps its KV cache
as the model's state, in the form that OpenVINO's CPU plugin fuses with its attention.
"""

import json
import sys
from pathlib import Path

import nncf
import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

import openvino
import openvino.opset13 as ops
from benchmarks.openvino.rival import pictures
from openvino.op.util import Variable, VariableInfo


class Tower(torch.nn.Module):
    """transformers' own modules, without the code for padded pictures."""

    def __init__(self, model):
        super().__init__()
        self.vision, self.connector = model.vision_model, model.connector

    def forward(self, pixels):
        embeddings = self.vision.embeddings
        hidden = embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2) + embeddings.position_embedding.weight
        for layer in self.vision.encoder.layers:
            hidden = layer(hidden, None)
        return self.connector(self.vision.post_layernorm(hidden))


class Llm:
    """A Llama's graph, from embeddings to the last token's logits."""

    def __init__(self, text, head):
        config, self._updates = text.config, []
        self._kv_heads, self._group = (
            config.num_key_value_heads,
            config.num_attention_heads // config.num_key_value_heads,
        )
        self._size = config.hidden_size // config.num_attention_heads
        shapes = [-1, -1, config.hidden_size], *[[-1, 1, -1, self._size]] * 2, [-1, 1, -1, -1]
        inputs = [ops.parameter(shape, np.float32) for shape in shapes] + [ops.parameter([-1], np.int32)]
        hidden, self._cos, self._sin, self._mask, self._beams = inputs
        self._batch = ops.gather(ops.shape_of(hidden), [0], 0)
        for layer in text.layers:
            hidden = hidden + self._attention(layer.self_attn, self._norm(layer.input_layernorm, hidden))
            x, mlp = self._norm(layer.post_attention_layernorm, hidden), layer.mlp
            gated = ops.swish(self._linear(mlp.gate_proj, x)) * self._linear(mlp.up_proj, x)
            hidden = hidden + self._linear(mlp.down_proj, gated)
        last = ops.slice(hidden, [-1], [sys.maxsize], [1], [1])
        self.graph = openvino.Model(
            [ops.result(self._linear(head, self._norm(text.norm, last)))], self._updates, inputs
        )

    def _linear(self, module, x):
        return ops.matmul(x, module.weight.detach().numpy(), False, True)

    def _norm(self, module, x):
        mean = ops.reduce_mean(ops.power(x, np.float32(2)), [-1], True)
        inverse = ops.power(ops.sqrt(ops.add(mean, np.float32(module.variance_epsilon))), np.float32(-1))
        return ops.multiply(module.weight.detach().numpy()[None, None], x * inverse)

    def _attention(self, module, x):
        q, k, v = (
            ops.transpose(ops.reshape(self._linear(part, x), [0, 0, -1, self._size], True), [0, 2, 1, 3])
            for part in (module.q_proj, module.k_proj, module.v_proj)
        )
        out = ops.scaled_dot_product_attention(self._rope(q), self._kept(self._rope(k)), self._kept(v), self._mask)
        return self._linear(module.o_proj, ops.reshape(ops.transpose(out, [0, 2, 1, 3]), [0, 0, -1], True))

    def _rope(self, x):
        half = self._size // 2
        first, second = ops.slice(x, [0], [half], [1], [3]), ops.slice(x, [half], [sys.maxsize], [1], [3])
        return x * self._cos + ops.concat([ops.multiply(second, np.float32(-1)), first], -1) * self._sin

    def _kept(self, new):
        """All K or V so far, with each head repeated for its group of queries."""
        described = VariableInfo()
        described.variable_id, described.data_type = f"cache-{len(self._updates)}", openvino.Type.f32
        described.data_shape = openvino.PartialShape([-1, self._kv_heads, -1, self._size])
        nothing = ops.broadcast(np.float32(0), ops.concat([self._batch, np.array([self._kv_heads, 0, self._size])], 0))
        state = Variable(described)
        whole = ops.concat([ops.gather(ops.read_value(nothing, state), self._beams, 0), new], 2)
        self._updates.append(ops.assign(whole, state))
        repeated = ops.multiply(ops.unsqueeze(whole, [2]), np.ones((1, 1, self._group, 1, 1), np.float32))
        return ops.reshape(repeated, [0, self._kv_heads * self._group, -1, self._size], True)


@torch.no_grad()
def export(name, video, folder):
    folder.mkdir(parents=True, exist_ok=True)
    whole = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).eval()
    text, side = whole.model.text_model, whole.config.vision_config.image_size
    samples = [pixels for _, pixels in pictures(video, side)][8::16]
    tower = openvino.convert_model(Tower(whole.model), example_input=torch.tensor(samples[0]), input=samples[0].shape)
    tuning = nncf.AdvancedQuantizationParameters(disable_bias_correction=True, smooth_quant_alpha=0.6)
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(samples), "advanced_parameters": tuning}
    openvino.save_model(nncf.quantize(tower, nncf.Dataset(samples), **options), folder / "tower.xml", False)
    openvino.save_model(nncf.compress_weights(Llm(text, whole.lm_head).graph), folder / "llm.xml", False)
    np.save(folder / "embeddings.npy", text.embed_tokens.weight.half().numpy())
    AutoTokenizer.from_pretrained(name).backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "facts.json").write_text(json.dumps({"side": side, "frequencies": text.rotary_emb.inv_freq.tolist()}))


if __name__ == "__main__":
    export(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
