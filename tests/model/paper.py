"""The paper's Eq. 1 to 7 and its ablations, read literally: one sequence, two full attentions a layer, and no kernel.

It shares only weights with the model. Each turn runs the whole spatial sequence again with its own keyframes.
"""

import math
import statistics

import torch
import torch.nn.functional as F


def rms_norm(x, module):
    return module.weight * x / (x.pow(2).mean(-1, keepdim=True) + module.variance_epsilon).sqrt()


def average_pool(frames, grid):
    side = math.isqrt(frames.shape[1])
    pictures = frames.reshape(len(frames), side, side, -1).permute(0, 3, 1, 2)
    return F.adaptive_avg_pool2d(pictures, grid).permute(0, 2, 3, 1).reshape(len(frames), grid * grid, -1)


def rope(x, positions, theta):
    half = x.shape[-1] // 2
    angles = positions[:, None, None].double() * theta ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def project(layer, branch, name, x):
    linear = getattr(layer.self_attn, f"{name}_proj")
    y = F.linear(x, linear.weight, linear.bias)
    if name in getattr(getattr(layer, branch, None), "lora", {}):
        down, up = getattr(layer, branch).lora[name]
        y = y + x @ down.weight.T @ up.weight.T
    return y


def self_attention(config, layer, branch, hidden, positions, fast_pairs=0):
    """Eq. 4. Returns the heads' outputs and the attention map. The first `fast_pairs` of RoPE take no part."""
    text, x = config.text_config, rms_norm(hidden, layer.input_layernorm)
    q, k, v = (project(layer, branch, name, x).reshape(len(x), -1, text.head_dim) for name in "qkv")
    if hasattr(layer.self_attn, "q_norm"):
        q, k = rms_norm(q, layer.self_attn.q_norm), rms_norm(k, layer.self_attn.k_norm)
    q, k = (rope(y, positions, text.rope_parameters["rope_theta"]) for y in (q, k))
    q = q.index_fill(2, torch.arange(text.head_dim).view(2, -1)[:, :fast_pairs].flatten(), 0)
    k, v = (y.repeat_interleave(q.shape[1] // y.shape[1], 1) for y in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(text.head_dim)
    attention = logits.masked_fill(torch.ones(len(x), len(x)).triu(1).bool(), -math.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", attention, v), attention


def feed_forward(layer, hidden):
    x, mlp = rms_norm(hidden, layer.post_attention_layernorm), layer.mlp
    return hidden + (F.silu(x @ mlp.gate_proj.weight.T) * (x @ mlp.up_proj.weight.T)) @ mlp.down_proj.weight.T


def keyframes(config, index, scores, frames, neutral, allowed):
    """Eq. 5 and Table 6."""
    count, k = len(frames), min(config.num_keyframes, len(frames))
    chunks = [[t for t in range(count) if t * k // count == chunk] for chunk in range(k)]
    if config.selection == "uniform" or (config.selection == "debiased" and neutral is None):
        return frames[[int((i + 0.5) * count / k) for i in range(k)]]
    if config.selection == "segment":
        return frames[[max(chunk, key=lambda t: scores[t]) for chunk in chunks]]
    if config.selection == "weighted":
        return torch.stack([sum(scores[t] * frames[t] for t in chunk) / scores[chunk].sum() for chunk in chunks])
    if config.selection == "importance":  # Gumbel's trick
        scores = scores.log() - (-torch.rand(count, generator=torch.Generator().manual_seed(index)).log()).log()
    if config.selection == "debiased":
        scores = scores / neutral[index]
        scores[[int((i + 0.5) * count / k) for i in range(k)]] += 1e-3
    return frames[sorted(sorted(allowed, key=lambda t: -scores[t])[:k])]


def gates(config, layer, hidden):
    """Eq. 6 and Table 7: [rows, 1 or heads, 2]."""
    if config.router == "add":
        return torch.ones(len(hidden), 1, 2)
    if config.router == "scalar":
        return layer.router.bias.softmax(0).expand(len(hidden), 1, 2)
    logits = rms_norm(hidden, layer.input_layernorm) @ layer.router.weight.T + layer.router.bias
    return logits.reshape(len(hidden), -1, 2).softmax(-1)


def mix(gate, temporal, spatial):
    """Eq. 7."""
    return gate[..., :1] * temporal + gate[..., 1:] * spatial


def embed(model, inputs):
    """Eq. 1 to 3: the frames in high and in low resolution, the sequence's embeddings, and the rows of each frame."""
    config, tokens = model.config, inputs["input_ids"][0]
    lead, video = inputs["video_layout"][0, :2].tolist()
    mean, std = (torch.tensor(x, dtype=torch.float64)[:, None, None] for x in (config.image_mean, config.image_std))
    pixels = (inputs["pixel_values"].double() / 255 - mean) / std

    def encode(pixels, **options):
        patches = model.tower.vision(pixel_values=pixels, **options).last_hidden_state
        patches = average_pool(patches, min(config.keyframe_grid, math.isqrt(patches.shape[1])))
        return model.connector.linear_2(F.gelu(model.connector.linear_1(patches)))

    frames = low = encode(pixels)
    if config.shortlist:
        small = F.interpolate(pixels, config.coarse_size or pixels.shape[-1] // 2, mode="bicubic", antialias=True)
        low = encode(small, interpolate_pos_encoding=True)
    coarse, low = low, low if config.framework == "full" else average_pool(low, config.temporal_grid)
    if (fix := model.model.correction) is not None:
        low = low + size_of(low) * (fix.up(F.gelu(fix.down(low / size_of(low)))) + fix.by_place)
    rows = list(low.flatten(0, 1))
    if config.framework == "slow_fast":
        k = min(config.num_keyframes, len(frames))
        rows += list(frames[[int((i + 0.5) * len(frames) / k) for i in range(k)]].flatten(0, 1))
    places = [i for i in range(lead, lead + video) if tokens[i] == config.frame_token_id]
    from_frames = dict(zip(places, rows, strict=True))
    hidden = torch.stack([from_frames.get(i, model.model.embed_tokens.weight[t]) for i, t in enumerate(tokens)])
    return frames, coarse, hidden, torch.tensor(places[: low.shape[0] * low.shape[1]]).reshape(len(frames), -1)


def size_of(tokens):
    return tokens.pow(2).mean(-1, keepdim=True).sqrt()


def corrected(model, index, hidden, coarse, rows_of_frame):
    """What enters this layer of a distilled model, given what left the one before."""
    if model.model.correction is None or not index:
        return hidden
    added = size_of(average_pool(coarse, model.config.temporal_grid)) * model.model.correction.by_layer[index - 1]
    return hidden.index_add(0, rows_of_frame.flatten(), added.flatten(0, 1))


def plain_layer(config, layer, hidden):
    """The backbone's own layer, and its attention map."""
    attended, attention = self_attention(config, layer, "temporal", hidden, torch.arange(len(hidden)))
    return feed_forward(layer, hidden + project(layer, "temporal", "o", attended.flatten(1))), attention


def in_context(model, frames, hidden, rows_of_frame, lead):
    """For each layer, the rows with which each frame enters it when it is alone after the lead and its timestamp."""
    starts, entering = [lead, *(rows_of_frame[:-1, -1] + 1)], []
    alone = [
        torch.cat([hidden[:lead], hidden[a : rows[0]], f])
        for a, rows, f in zip(starts, rows_of_frame, frames, strict=True)
    ]
    for layer in model.model.layers:
        entering.append(torch.stack([rows[-frames.shape[1] :] for rows in alone]))
        alone = [plain_layer(model.config, layer, rows)[0] for rows in alone]
    return entering


def together(model, frames, coarse, video, rows_of_frame, lead, shortlist):
    """For each layer, the rows with which a video of the shortlist and its fillers enters it; and their keyframes."""
    starts = [lead, *(rows_of_frame[:, -1] + 1)]
    parts = [(video[:lead], None)]
    for frame in spaced(list(shortlist), len(frames), len(shortlist) + model.config.filler_frames):
        around = [t for t in shortlist if t <= frame][-1:] + [t for t in shortlist if t > frame][:1]
        shown = min(around, key=lambda other: (other != frame, float((coarse[other] - coarse[frame]).square().sum())))
        stamp = video[starts[frame] : rows_of_frame[frame, 0]]
        parts += [(stamp, None), (frames[shown], frame if frame == shown else None)]
    parts.append((video[starts[-1] :], None))
    entering = [torch.cat([rows for rows, _ in parts])]
    for layer in model.model.layers:
        entering.append(plain_layer(model.config, layer, entering[-1])[0])
    return entering, [owner for rows, owner in parts for _ in rows]


@torch.no_grad()
def scout(model, video, question, coarse, rows_of_frame, fast_pairs=0):
    """[layers, heads, frames]: a question's attention with only the temporal branch. `video` is all before it."""
    hidden, votes = torch.cat([video, question]), []
    for index, layer in enumerate(model.model.layers):
        hidden = corrected(model, index, hidden, coarse, rows_of_frame)
        attention = self_attention(model.config, layer, "temporal", hidden, torch.arange(len(hidden)), fast_pairs)[1]
        hidden = plain_layer(model.config, layer, hidden)[0]
        votes.append(attention[:, len(video) :].mean(1)[:, rows_of_frame].sum(2))
    return torch.stack(votes)


def singled_out(model, votes, neutral, stands_out=0.4):
    """The frames to which the question adds most attention, if that stands out. The two are [layers, heads, frames]."""
    if model.vote is None:
        added = ((votes - neutral).sum((0, 1)) / neutral.sum((0, 1)).mean()).tolist()
        merits, least = [value - statistics.median(added) for value in added], stands_out
    else:
        odds = ((votes + 1e-5) / (neutral + 1e-5)).pow(model.vote.weight[..., None]).flatten(0, 1).prod(0)
        odds = (odds / statistics.geometric_mean(odds.tolist())).tolist()
        merits = [value / (sum(odds) + len(odds)) for value in odds]
        least = max(0.08, 1.5 * statistics.mean(merits))
    return [frame for frame in sorted(range(len(merits)), key=lambda t: -merits[t]) if merits[frame] > least]


def spaced(first, frames, count):
    """The `first`, then those in the widest gaps."""
    chosen = first[:count]

    def room(frame):
        mirrored = [-1 - frame, 2 * frames - 1 - frame]
        return min(abs(frame - other) for other in [*mirrored, *chosen])

    while len(chosen) < min(count, frames):
        chosen.append(max(range(frames), key=room))
    return sorted(chosen)


def covering(first, coarse, count):
    """The `first` in up to half the places. Evenly spaced frames fill the rest, and move to new scenes."""
    frames, first, count = range(len(coarse)), first[: math.ceil(count / 2)], min(count, len(coarse))
    looks = [[float((a - b).square().sum()) for b in coarse] for a in coarse]
    typical = statistics.mean(x for row in looks for x in row) or 1
    even = [int((i + 0.5) * len(frames) / count) for i in range(count)]
    for frame in [t for t in first if t in even] + [t for t in first if t not in even]:
        left = {m: sum(min(looks[k][t] for k in first + even if k != m) for t in frames) for m in set(even) - {frame}}
        even.remove(frame if frame in even else min(even, key=lambda m: left[m] / typical + 0.2 * (m - frame) ** 2))
    chosen = list(even)
    for place, usual in enumerate(even):
        others = first + chosen[:place] + chosen[place + 1 :]
        unseen = {m: sum(min(looks[k][t] for k in [*others, m]) for t in frames) for m in frames if m not in others}
        chosen[place] = min(unseen, key=lambda m: unseen[m] / typical + 4 * (m - usual) ** 2)
    return sorted(first + chosen)


def run(model, inputs, neutral=None):
    """The logits of one unpadded sequence, and each layer's frame scores for its first turn."""
    config = model.config
    lead, video = inputs["video_layout"][0, :2].tolist()
    start, voters = lead + video, inputs["voter_mask"][0].tolist()
    frames, coarse, hidden, rows_of_frame = embed(model, inputs)
    firsts = [i for i in range(start, len(voters)) if voters[i] and not voters[i - 1]]
    turns = list(zip(firsts, [*firsts[1:], len(voters)], strict=True))
    positions, spatial_text, all_scores = torch.arange(len(hidden)), hidden[start:], []
    allowed = dict.fromkeys(firsts, range(len(frames)))
    if config.shortlist:
        asked = model.model.embed_tokens.weight[config.neutral_ids]
        fast_pairs = 0 if model.vote is None else config.text_config.head_dim * 5 // 16
        neutral = scout(model, hidden[:start], asked, coarse, rows_of_frame, fast_pairs)
        for first, stop in turns:
            before = hidden[: first if config.joint_keyframes else start]
            question = hidden[[i for i in range(first, stop) if voters[i]]]
            votes = scout(model, before, question, coarse, rows_of_frame, fast_pairs)
            best = singled_out(model, votes, neutral)
            if config.joint_keyframes:
                allowed[first] = covering(best, coarse.detach(), config.shortlist)
            else:
                allowed[first] = spaced(best, len(frames), config.shortlist)
        neutral = scout(model, hidden[:start], asked, coarse, rows_of_frame).mean(1)
    sources = in_context(model, frames, hidden, rows_of_frame, lead) if config.contextual_keyframes else None
    joint = {
        first: together(model, frames, coarse.detach(), hidden[:start], rows_of_frame, lead, own)
        for first, own in allowed.items()
    }

    for index, layer in enumerate(model.model.layers):
        hidden = corrected(model, index, hidden, coarse, rows_of_frame)
        temporal, attention = self_attention(config, layer, "temporal", hidden, positions)
        if config.framework in ("full", "slow_fast"):
            hidden = feed_forward(layer, hidden + project(layer, "temporal", "o", temporal.flatten(1)))
            continue
        spatial = []
        for first, stop in turns:
            votes = attention.detach()[:, [i for i in range(first, stop) if voters[i]]].mean((0, 1))
            scores = votes[rows_of_frame].sum(1)
            all_scores += [scores] * (first == start)
            if config.joint_keyframes:
                chosen = keyframes(config, index, scores, torch.arange(len(frames)), neutral, allowed[first]).tolist()
                entering, owners = joint[first]
                kept = torch.tensor([at for at, owner in enumerate(owners) if owner is None or owner in chosen])
                sequence = torch.cat([entering[index][kept], spatial_text[: stop - start]])
                places = torch.cat([start - len(owners) + kept, torch.arange(start, stop)])
                spatial.append(self_attention(config, layer, "spatial", sequence, places)[0][first - stop :])
                continue
            keys = keyframes(config, index, scores, sources[index] if sources else frames, neutral, allowed[first])
            keys = keys.flatten(0, 1)
            if not sources:
                keys = keys @ layer.keyframe_projector.weight.T + layer.keyframe_projector.bias
            sequence = torch.cat([hidden[:lead], keys, spatial_text[: stop - start]])
            places = torch.cat([torch.arange(lead), torch.arange(start - len(keys), stop)])
            spatial.append(self_attention(config, layer, "spatial", sequence, places)[0][first - stop :])
        spatial = torch.cat(spatial)

        last = index == len(model.model.layers) - 1
        fuses = last or (config.fusion != "output" and (index + 1) % config.fusion_every == 0)
        gate = gates(config, layer, hidden[start:]) if fuses else None
        if config.fusion == "head":
            spatial = mix(gate, temporal[start:], spatial)
            temporal, gate = torch.cat([temporal[:start], spatial]), torch.full((1, 1, 2), 0.5)
        temporal = project(layer, "temporal", "o", temporal.flatten(1))
        spatial = project(layer, "spatial", "o", spatial.flatten(1))
        if fuses and config.fusion in ("attention", "head"):
            residual = mix(gate[:, 0], hidden[start:], spatial_text) if config.fusion_every > 1 else hidden[start:]
            text = residual + mix(gate[:, 0], temporal[start:], spatial)
            hidden = feed_forward(layer, torch.cat([hidden[:start] + temporal[:start], text]))
            spatial_text = hidden[start:]
        else:
            hidden, spatial_text = feed_forward(layer, hidden + temporal), feed_forward(layer, spatial_text + spatial)
            if fuses:
                spatial_text = mix(gate[:, 0], hidden[start:], spatial_text)
                hidden = torch.cat([hidden[:start], spatial_text])
    return rms_norm(hidden, model.model.norm) @ model.lm_head.weight.T, all_scores


def logits_and_loss(model, inputs):
    """Eq. 9 on top of `run`."""
    neutral = None
    if model.config.selection == "debiased" and not model.config.shortlist:
        start = int(inputs["video_layout"][0, :2].sum())
        ids = torch.cat([inputs["input_ids"][:, :start], torch.tensor([model.config.neutral_ids])], 1)
        neutral = run(model, {**inputs, "input_ids": ids, "voter_mask": torch.arange(ids.shape[1])[None] >= start})[1]
    logits, _ = run(model, inputs, neutral)
    return logits, F.cross_entropy(logits[:-1], inputs["labels"][0, 1:])
