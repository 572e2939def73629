"""Other places and ways for the two branches to meet (Tables 7, 9 and 12)."""

from typing import Any

import torch
from torch import Tensor, nn

from divid.model.config import DividConfig
from divid.model.layer import DividLayer, Selection
from divid.model.rows.branches import spatial_attention, temporal_attention
from divid.model.rows.plan import Plan
from divid.model.rows.positions import Rotary


class ScalarRouter(nn.Module):
    """One learned gate for all tokens of a layer."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, x: Tensor) -> Tensor:
        return self.bias.expand(x.shape[0], 2)


class EvenRouter(nn.Module):
    """Equal weights. Twice their mix is the sum that the paper calls Add."""

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape[0], 2)


class AddLayer(DividLayer):
    """The sum of the two branches."""

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, features: Tensor, plan: Plan, rotary: Rotary
    ) -> Tensor:
        return 2 * super().attend_text(x, q, k, v, features, plan, rotary)


class HeadFusionLayer(DividLayer):
    """A gate for each head of each token."""

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, features: Tensor, plan: Plan, rotary: Rotary
    ) -> Tensor:
        keys = self.keyframes(q, k, features, plan, rotary)
        router_logits = self.router(x).unflatten(1, (q.shape[1], 2))
        plan.record_gates(self.index, router_logits)
        gate = router_logits.softmax(-1)[..., 1:].to(q.dtype)
        return torch.lerp(temporal_attention(q, k, v, plan, keys), spatial_attention(q, k, v, plan, keys), gate)


class LowRankUp(nn.Linear):
    """The second factor of a LoRA. It starts at zero."""


class _Projections(nn.Module):
    """The shared Q, K, V and O as one branch sees them: with its own LoRA on each, if `rank` is not 0."""

    def __init__(self, shared: Any, rank: int) -> None:
        super().__init__()
        self.lora = nn.ModuleDict()
        for name in "qkvo" if rank else "":
            projection = getattr(shared, f"{name}_proj")
            down = nn.Linear(projection.in_features, rank, bias=False)
            self.lora[name] = nn.Sequential(down, LowRankUp(rank, projection.out_features, bias=False))

    def forward(self, shared: Any, name: str, x: Tensor) -> Tensor:
        projected = getattr(shared, f"{name}_proj")(x)
        return projected + self.lora[name](x) if self.lora else projected


class TwoStreamLayer(DividLayer):
    """Branches that differ in their weights or in their input, so that each needs a pass of its own.

    Between fusions, `hidden` holds the text twice: [video, temporal text, spatial text]. Lead and video rows belong
    to the temporal stream. Keyframes are chosen by the temporal stream, and the gate reads its input.
    """

    def __init__(self, config: DividConfig, index: int, selection: Selection, router: nn.Module) -> None:
        super().__init__(config, index, selection, router)
        self.temporal, self.spatial = (_Projections(self.self_attn, config.branch_lora) for _ in range(2))
        self.gain = 2 if config.router == "add" else 1
        fuses = self.is_last or (config.fusion != "output" and (index + 1) % config.fusion_every == 0)
        self.fuses_after = ("attention" if config.fusion == "attention" else "ffn") if fuses else None
        if not fuses:
            del self.router

    def update(self, hidden: Tensor, features: Tensor, plan: Plan, rotary: Rotary) -> Tensor:
        rows, video = len(plan.positions), self.video_queries(plan)
        text = rows - plan.video_rows
        if len(hidden) == rows:
            hidden = torch.cat([hidden, hidden[plan.video_rows :]])
        x = self.input_layernorm(hidden)
        temporal_x, spatial_x = x[:rows], torch.cat([x[: plan.video_rows], x[rows:]])
        q, k, v = self._project(self.temporal, temporal_x, rotary)
        spatial_q, spatial_k, spatial_v = self._project(self.spatial, spatial_x, rotary)
        temporal_kv = plan.remember(str(self.index), k, v)
        spatial_kv = plan.remember(f"{self.index}.spatial", spatial_k, spatial_v)

        temporal, spatial = self.attend_video(q[:video], k, v, plan), q[:0]
        if plan.layout is not None:
            text_q = q[plan.video_rows :]
            keys = self.keyframes(text_q, temporal_kv[0], features, plan, rotary)
            temporal = torch.cat([temporal, temporal_attention(text_q, *temporal_kv, plan, keys)])
            spatial = spatial_attention(spatial_q[plan.video_rows :], *spatial_kv, plan, keys)
        outputs = [self.temporal(self.self_attn, "o", temporal.flatten(1))]
        outputs.append(self.spatial(self.self_attn, "o", spatial.flatten(1)))
        # Under "add" the streams enter equal and their even mix is taken, so each text update counts twice.
        update = torch.cat([outputs[0][:video], self.gain * outputs[0][video:], self.gain * outputs[1]])
        hidden = hidden[plan.video_rows - video :] + update

        def fuse(streams: Tensor) -> Tensor:
            router_logits = self.router(temporal_x[plan.video_rows :])
            plan.record_gates(self.index, router_logits)
            video_rows, temporal_text, spatial_text = streams.split([video, text, text])
            gate = router_logits.softmax(-1)[:, 1:].to(streams.dtype)
            return torch.cat([video_rows, torch.lerp(temporal_text, spatial_text, gate)])

        hidden = self.feed_forward(fuse(hidden) if self.fuses_after == "attention" else hidden)
        return fuse(hidden) if self.fuses_after == "ffn" else hidden

    def project_kv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Keyframes belong to the spatial branch."""
        return self._project_kv(self.spatial, x)

    def _project_kv(self, branch: _Projections, x: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (branch(self.self_attn, name, x) for name in "kv")
        return self.split_heads(k, "k_norm"), self.split_heads(v)

    def _project(self, branch: _Projections, x: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
        q = self.split_heads(branch(self.self_attn, "q", x), "q_norm")
        k, v = self._project_kv(branch, x)
        return rotary.rows.rotate(q), rotary.rows.rotate(k), v
