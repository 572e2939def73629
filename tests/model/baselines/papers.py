"""AKS, ToMe and AIM, read literally: one frame or one sequence at a time, in Python's lists, with no cache."""

import math

import torch
import torch.nn.functional as F

from tests.model import paper


def aks(scores, count, deepest):
    """Judge and split, level by level. A stretch at depth d gets count / 2 ** d frames."""
    scores = [(score - min(scores)) / (max(scores) - min(scores)) for score in scores]
    stretches, chosen = [list(range(len(scores)))], []
    for depth in range(deepest + 1):
        halves = []
        for stretch in stretches:
            ranked = sorted(stretch, key=lambda frame: -scores[frame])
            top, everything = ([scores[frame] for frame in frames] for frames in (ranked[:count], stretch))
            if sum(top) / len(top) - sum(everything) / len(everything) > 0.8 or depth == deepest:
                chosen += ranked[: count // 2**depth]
            else:
                halves += [stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]]
        stretches = halves
    return sorted(chosen)


def matched(metric, count, protected=0):
    """Bipartite soft matching: the groups of tokens that become one, set A's that stay and then set B's."""
    a, b = range(0, len(metric), 2), range(1, len(metric), 2)
    alike = F.cosine_similarity(metric[:, None], metric[None], dim=2).tolist()
    partner = {i: max(b, key=lambda j: alike[i][j]) for i in a}
    edges = sorted(a, key=lambda i: math.inf if i < protected else -alike[i][partner[i]])
    staying = sorted(edges[count:]) if protected else edges[count:]
    return [[i] for i in staying] + [[j, *(i for i in edges[:count] if partner[i] == j)] for j in b]


def merged(rows, sources, groups):
    """Each group's mean over all its sources, and those."""
    joined = [[source for i in group for source in sources[i]] for group in groups]
    sums = [sum(len(sources[i]) * rows[i] for i in group) for group in groups]
    return torch.stack([total / len(own) for total, own in zip(sums, joined, strict=True)]), joined


def tome_tower(model, pixels):
    """One frame's patches. A token's key is repeated for each of its patches, which is proportional attention."""
    vision, protected = model.tower.vision, model.tower.kind.class_tokens
    hidden = getattr(vision, "pre_layrnorm", lambda x: x)(vision.embeddings(pixels[None]))[0]
    sources, layers = [[i] for i in range(len(hidden))], vision.encoder.layers
    count = round((len(hidden) - protected) * (1 - model.config.budget) / len(layers))
    for layer in layers:
        x, own = layer.layer_norm1(hidden), layer.self_attn
        q, k, v = own.qkv(x).chunk(3, 1) if hasattr(own, "qkv") else (own.q_proj(x), own.k_proj(x), own.v_proj(x))
        q, k, v = (y.unflatten(1, (vision.config.num_attention_heads, -1)) for y in (q, k, v))
        each = [token for token, patches in enumerate(sources) for _ in patches]
        weights = (torch.einsum("qhd,khd->hqk", q, k[each]) / math.sqrt(q.shape[2])).softmax(-1)
        attended = torch.einsum("hqk,khd->qhd", weights, v[each]).flatten(1)
        hidden = hidden + (own.projection if hasattr(own, "qkv") else own.out_proj)(attended)
        hidden, sources = merged(hidden, sources, matched(k.mean(1), count, protected))
        hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
    token_of = {patch: token for token, patches in enumerate(sources) for patch in patches}
    hidden = hidden[[token_of[patch] for patch in range(protected, len(token_of))]]
    return hidden if vision.config.model_type == "clip_vision_model" else vision.post_layernorm(hidden)


def frame_rows(model, pixels):
    """One frame as it enters the language model."""
    config, tome = model.config, model.config.framework == "tome"
    patches = tome_tower(model, pixels)[None] if tome else model.tower.vision(pixels[None]).last_hidden_state
    rows = model.connector.linear_2(F.gelu(model.connector.linear_1(paper.average_pool(patches, config.keyframe_grid))))
    rows, sources = rows[0], [[i] for i in range(rows.shape[1])]
    left = round(config.budget * len(rows))
    step = math.ceil((len(rows) - left) / config.vision_config.num_hidden_layers) if tome else math.inf
    while len(rows) > left:
        groups = matched(rows, min(step, len(rows) - left, len(rows) // 2))
        rows, sources = merged(rows, sources if tome else [[0]] * len(rows), groups)
    return rows[sorted(range(len(rows)), key=lambda i: min(sources[i]))] if tome else rows


def page_rank(attention):
    """Of [heads, rows, rows]. A softmax at a temperature of 0.1 is the weights to the power of 10."""
    links = F.normalize(attention**10, p=1, dim=2, eps=0)
    return (torch.linalg.matrix_power(links, 5).mean(1) ** 2).mean(0).sqrt()


def logits(model, inputs):
    """Those of one sequence's text. Each turn has a copy of the lead and the video, which AIM prunes for it."""
    config, tokens, voters = model.config, inputs["input_ids"][0], inputs["voter_mask"][0].tolist()
    mean, std = (torch.tensor(x, dtype=torch.float64)[:, None, None] for x in (config.image_mean, config.image_std))
    visual = (tokens == config.frame_token_id).nonzero()[:, 0]
    rows = torch.cat([frame_rows(model, (pixels.double() / 255 - mean) / std) for pixels in inputs["pixel_values"]])
    hidden, start = model.model.embed_tokens(tokens).index_copy(0, visual, rows), voters.index(1)
    firsts = [i for i in range(start, len(voters)) if voters[i] and not voters[i - 1]]
    turns = list(zip(firsts, [*firsts[1:], len(voters)], strict=True))
    text, videos = hidden[start:], [(hidden[:start], list(range(start)))] * len(turns)

    for number, layer in enumerate(model.model.layers, 1):
        new_text = []
        for turn, (first, stop) in enumerate(turns):
            video, places = videos[turn]
            sequence, positions = torch.cat([video, text[: stop - start]]), torch.tensor([*places, *range(start, stop)])
            attended, _ = paper.self_attention(config, layer, "temporal", sequence, positions)
            after = paper.feed_forward(layer, sequence + layer.self_attn.o_proj(attended.flatten(1)))
            new_text.append(after[first - stop :])
            kept = list(range(len(places)))
            if config.framework == "aim" and number >= config.prune_layers[0]:
                asked = [*kept, *(len(places) + i - start for i in range(first, stop) if voters[i])]
                ranks = page_rank(paper.self_attention(config, layer, "temporal", sequence[asked], positions[asked])[1])
                l1, l2 = config.prune_layers
                ranked = sorted((i for i in kept if places[i] in visual), key=lambda i: -ranks[i])
                pruned = ranked[len(visual) * max(l2 - number - 1, 0) // (l2 - l1) :]
                kept = [i for i in kept if i not in pruned]
            videos[turn] = after[kept], [places[i] for i in kept]
        text = torch.cat(new_text)
    return paper.rms_norm(text, model.model.norm) @ model.lm_head.weight.T
