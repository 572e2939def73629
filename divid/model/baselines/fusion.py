"""Other places and ways for the two branches to meet (Tables 7, 9 and 12)."""

import torch
from torch import Tensor, nn

from divid.model.block import one_branch, split_step, temporal_attention
from divid.model.config import DividConfig
from divid.model.context import ForwardContext, Rotary
from divid.model.kv_cache import KeyValues
from divid.model.layer import DividLayer, Selection, SoftRouter
from divid.model.methods import Divid
from divid.model.tower import TowerKind
from divid.ops.operators import dual_attention


class FusionAblation(Divid):
    """Divid with another `router`, `fusion`, `fusion_every` or `branch_lora`."""

    def __init__(self, config: DividConfig, kind: TowerKind) -> None:
        super().__init__(config, kind)
        if config.fusion_every > 1 and config.fusion != "attention":
            raise ValueError(f"fusion_every needs fusion 'attention', not {config.fusion!r}")
        if config.fusion_every > (depth := config.text_config.num_hidden_layers):
            raise ValueError(f"fusion_every is {config.fusion_every}, over the {depth} layers")
        if config.fusion == "head" and (config.router != "soft" or config.branch_lora):
            raise ValueError(
                "fusion 'head' is a soft gate a head before one shared o_proj; leave router and branch_lora"
            )
        if config.router == "add" and (config.fusion != "attention" or config.fusion_every > 1):
            raise ValueError("router 'add' would double the residual stream; it needs fusion after every attention")

    def layer_class(self) -> type[DividLayer]:
        config = self.config
        if config.fusion == "head":
            return HeadFusionLayer
        if config.fusion != "attention" or config.fusion_every > 1 or config.branch_lora:
            return TwoStreamLayer
        return AddLayer if config.router == "add" else DividLayer

    def make_router(self) -> nn.Module:
        config, text = self.config, self.config.text_config
        if config.router == "soft":
            return SoftRouter(text.hidden_size, 2 * (text.num_attention_heads if config.fusion == "head" else 1))
        return ScalarRouter() if config.router == "scalar" else EvenRouter()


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
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext
    ) -> Tensor:
        return 2 * super().attend_text(x, q, k, v, frames, rotary, context)


class HeadFusionLayer(DividLayer):
    """A gate for each head of each token."""

    def attend_text(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext
    ) -> Tensor:
        keys = self.keyframes(q, k, frames, rotary, context)
        router_logits = self.router(x).unflatten(1, (q.shape[1], 2))
        context.record_gates(self.index, router_logits)
        gate = router_logits.softmax(-1)[..., 1:].to(q.dtype)
        return torch.lerp(temporal_attention(q, k, v, context, keys), _spatial_attention(q, k, v, context, keys), gate)


class LowRankUp(nn.Linear):
    """The second factor of a LoRA. It starts at zero."""


class _Projections(nn.Module):
    """The shared Q, K, V and O as one branch sees them: with its own LoRA on each, if `rank` is not 0."""

    def __init__(self, shared: nn.Module, rank: int) -> None:
        super().__init__()
        self.lora = nn.ModuleDict()
        for name in "qkvo" if rank else "":
            projection = getattr(shared, f"{name}_proj")
            down = nn.Linear(projection.in_features, rank, bias=False)
            self.lora[name] = nn.Sequential(down, LowRankUp(rank, projection.out_features, bias=False))

    def forward(self, shared: nn.Module, name: str, x: Tensor) -> Tensor:
        projected = getattr(shared, f"{name}_proj")(x)
        return projected + self.lora[name](x) if self.lora else projected


class TwoStreamLayer(DividLayer):
    """Branches that differ in their weights or in their input, so that each needs a pass of its own.

    Between fusions, `hidden` holds the text twice: [video, temporal text, spatial text]. Lead and video tokens belong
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

    def update(self, hidden: Tensor, frames: Tensor, rotary: Rotary, context: ForwardContext) -> Tensor:
        plan = context.plan
        tokens, video = len(plan.positions), self.video_queries(plan)
        text = tokens - plan.videos.tokens
        if len(hidden) == tokens:
            hidden = torch.cat([hidden, hidden[plan.videos.tokens :]])
        x = self.input_layernorm(hidden)
        temporal_x, spatial_x = x[:tokens], torch.cat([x[: plan.videos.tokens], x[tokens:]])
        q, k, v = self._project(self.temporal, temporal_x, rotary)
        spatial_q, spatial_k, spatial_v = self._project(self.spatial, spatial_x, rotary)
        temporal_kv = context.store(str(self.index), k, v)
        spatial_kv = context.store(f"{self.index}.spatial", spatial_k, spatial_v)

        temporal, spatial = self.attend_video(q[:video], k, v, plan), q[:0]
        if plan.layout is not None:
            text_q = q[plan.videos.tokens :]
            keys = self.keyframes(text_q, temporal_kv[0], frames, rotary, context)
            temporal = torch.cat([temporal, temporal_attention(text_q, *temporal_kv, context, keys)])
            spatial = _spatial_attention(spatial_q[plan.videos.tokens :], *spatial_kv, context, keys)
        outputs = [self.temporal(self.self_attn, "o", temporal.flatten(1))]
        outputs.append(self.spatial(self.self_attn, "o", spatial.flatten(1)))
        # Under "add" the streams enter equal and their even mix is taken, so each text update counts twice.
        update = torch.cat([outputs[0][:video], self.gain * outputs[0][video:], self.gain * outputs[1]])
        hidden = hidden[plan.videos.tokens - video :] + update

        def fuse(streams: Tensor) -> Tensor:
            router_logits = self.router(temporal_x[plan.videos.tokens :])
            context.record_gates(self.index, router_logits)
            video_tokens, temporal_text, spatial_text = streams.split([video, text, text])
            gate = router_logits.softmax(-1)[:, 1:].to(streams.dtype)
            return torch.cat([video_tokens, torch.lerp(temporal_text, spatial_text, gate)])

        hidden = self.feed_forward(fuse(hidden) if self.fuses_after == "attention" else hidden)
        return fuse(hidden) if self.fuses_after == "ffn" else hidden

    def update_together(
        self, hidden: Tensor, frames: Tensor, rotary: Rotary, contexts: tuple[ForwardContext, ...]
    ) -> Tensor:
        streams = hidden.unflatten(0, (-1, len(rotary.tokens.cos)))
        updated = [
            self.update(streams[:, own].flatten(0, 1), frames, angles, context).unflatten(0, (-1, own.stop - own.start))
            for own, angles, context in split_step(rotary, contexts)
        ]
        return torch.cat(updated, dim=1).flatten(0, 1)

    def project_kv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Keyframes belong to the spatial branch."""
        return self._project_kv(self.spatial, x)

    def _project_kv(self, branch: _Projections, x: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (branch(self.self_attn, name, x) for name in "kv")
        return self.split_heads(k, "k_norm"), self.split_heads(v)

    def _project(self, branch: _Projections, x: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
        q = self.split_heads(branch(self.self_attn, "q", x), "q_norm")
        k, v = self._project_kv(branch, x)
        return rotary.tokens.rotate(q), rotary.tokens.rotate(k), v


def _spatial_attention(q: Tensor, k: Tensor, v: Tensor, context: ForwardContext, keys: KeyValues) -> Tensor:
    """Attention to lead, keyframes and text."""
    return dual_attention(q, k, v, *keys, one_branch(q, spatial=True), context.layout)
