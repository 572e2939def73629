"""Float modules to quantise, and inputs on which the int8 product has one right answer."""

import torch
import torch.nn.functional as F
from torch import nn

from divid.ops import int8_llm
from divid.ops.int8 import Block, Linear, quantize

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
# Four weights whose products meet in 16 bits. Each fills the range; halves are rounded up, to the very limit of 128.
FULL_GROUPS = [[126, 0, 0, 0], [63, 63, 0, 0], [0, 63, 63, 0], [126, -126, 0, 0], [63, -63, -63, 63], [31.5] * 4]


class FloatLayer(nn.Module):
    """A pre-norm transformer layer, with weights large enough that each step matters."""

    def __init__(self, width, hidden, heads, activation="gelu", joint=False):
        super().__init__()
        self.heads, self.activation = heads, activation
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=0.1)
        self.qkv = nn.ModuleList(
            [nn.Linear(width, 3 * width)] if joint else [nn.Linear(width, width, bias=n != "k") for n in "qkv"]
        )
        self.out, self.fc1, self.fc2 = nn.Linear(width, width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        generator = torch.Generator().manual_seed(width)
        for x in self.requires_grad_(False).parameters():
            x.normal_(0, x.shape[1] ** -0.5 if x.ndim == 2 else 0.3, generator=generator)
        self.norm1.weight += 1
        self.norm2.weight += 1

    def forward(self, x):
        qkv = torch.cat([part(self.norm1(x)) for part in self.qkv], -1)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.fc2(ACTIVATIONS[self.activation](self.fc1(self.norm2(x))))

    def quantized(self, **changes):
        return Block(**dict(self.named_children()) | {"heads": self.heads, "activation": self.activation} | changes)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def linear_of(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return layer


def integer_case(rows=70, blocks=5, outputs=75):
    """`x`, `weight` and their product. Turned as the kernels turn them, they are integers that need no scaling."""
    generator = torch.Generator().manual_seed(0)
    a = torch.randint(-127, 128, (rows, blocks, 128), generator=generator)
    a[0], a[1], a[:, :, 0] = 127, -127, 127
    groups = torch.randint(-31, 32, (outputs, blocks, 32, 4), generator=generator).float()
    groups[:, :, 0] = torch.tensor(FULL_GROUPS[0])
    full = torch.tensor(FULL_GROUPS)[:, None, None]
    groups[: 2 * len(full)] = torch.cat([full, -full])
    b = groups.view(outputs, blocks, 16, 2, 2, 2).transpose(3, 4).flatten(2)

    index = torch.arange(128)
    parity = torch.tensor([(-1.0) ** n.bit_count() for n in range(128)])
    turn = parity[index[:, None] & index] * parity[index & index >> 1]
    product = 128 * a.flatten(1) @ b.round().long().flatten(1).T
    return (a.float() @ turn).flatten(1), (b @ turn).flatten(1), product


def assert_close_to_float(layer, x, result):
    """In each row, the layer's change to `x` errs by a few percent at most."""
    change = layer(x) - x
    errors = (result - x - change).norm(dim=-1) / change.norm(dim=-1)
    assert errors.mean() < 0.03
    assert errors.max() < 0.08


def llm_weight(weight, bias=None):
    return int8_llm.Weight(quantize([weight]), bias, *weight.shape)


def check_llm_products():
    """Every count of tokens takes its own tiles, and all must give a token the same bits."""
    x, gate, up, bias = normal(70, 200), normal(75, 200) / 14, normal(1, 75, 200)[0] / 14, normal(75)
    weights = llm_weight(gate), llm_weight(up, bias)
    whole, true = int8_llm.swiglu(x, *weights), F.silu(x @ gate.T) * (x @ up.T + bias)
    assert (whole - true).norm() < 0.04 * true.norm()
    for count in (*range(1, 10), 17, 65):
        assert torch.equal(int8_llm.swiglu(x[-count:], *weights), whole[-count:])


def check_int8():
    """What every instruction set must pass."""
    x, weight, product = integer_case()
    assert torch.equal(Linear(linear_of(weight))(x).long(), product)
    assert torch.equal(int8_llm.products(x, [llm_weight(weight)])[0].long(), product)
    check_llm_products()

    layer, x = FloatLayer(144, 200, 2), normal(3, 81, 144)
    block = layer.quantized()
    together = block(x)
    assert_close_to_float(layer, x, together)
    x[0, 5, 7] = torch.nan
    assert block(x)[0].isnan().all()
    assert torch.equal(block(x)[1:], together[1:])
    assert torch.equal(block(x[2:]), together[2:])
