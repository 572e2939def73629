"""The fused operators beside transformers' own steps, at the widths of a 1.5B decoder."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm, apply_rotary_pos_emb

from divid.ops.fused import add_rms_norm, rotate_and_store, swiglu
from divid.timing import kernel_clock

HIDDEN, WIDE, HEADS, KV_HEADS, HEAD_DIM = 1536, 8960, 12, 2, 128


@pytest.mark.parametrize("rows", [1, 1024])
@pytest.mark.parametrize("name", ["add_rms_norm", "swiglu", "rotate_and_store"])
@torch.inference_mode()
def test_fused(race, report, device, name, rows):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    def normal(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    norm, (x, residual) = Qwen2RMSNorm(HIDDEN).to(device, dtype), normal(2, rows, HIDDEN)
    weight, (gate, up) = norm.weight, normal(rows, 2 * WIDE).chunk(2, dim=1)
    q, k, v = normal(rows, HEADS + 2 * KV_HEADS, HEAD_DIM).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    (cos, sin), (all_k, all_v) = normal(2, rows, HEAD_DIM), normal(2, rows, KV_HEADS, HEAD_DIM)
    slots = torch.arange(rows, device=device)

    def rotate_then_store():
        all_k.index_copy_(0, slots, apply_rotary_pos_emb(q, k, cos, sin)[1])
        all_v.index_copy_(0, slots, v)

    ours, theirs = {
        "add_rms_norm": (lambda: add_rms_norm(x, residual, weight, 1e-6), lambda: norm(x + residual)),
        "swiglu": (lambda: swiglu(gate, up), lambda: F.silu(gate) * up),
        "rotate_and_store": (lambda: rotate_and_store(q, k, v, cos, sin, slots, all_k, all_v), rotate_then_store),
    }[name]
    best = race({"Divid": ours, "transformers": theirs}, kernel_clock(device), seconds=0.5)
    times = {f"{who} µs": 1e6 * s for who, s in best.items()}
    report("Fused steps", {"Operator": name, "Rows": rows, **times, "Speed-up": best["transformers"] / best["Divid"]})
