"""The shapes that the operators are timed on, and the arithmetic that each needs."""

from divid.ops._cases import Turn, Video, make_case, pack

TOP_K, PATCHES = 32, 64


def _video(frames, *turns):
    return Video(lead=16, frames=frames, stamp_rows=7, frame_rows=16, turns=turns)


SHAPES = {
    "prompt": [_video(128, Turn(text=64, queries=64, voters=64))],
    "train": [_video(128, Turn(text=256, queries=256, voters=64))],
    "ask-many": [_video(128, *[Turn(text=48, queries=48, voters=48)] * 16)],
    "ragged": [_video(16 * (i + 1), Turn(text=20 + 54 * i, queries=20 + 54 * i, voters=20)) for i in range(8)],
    "decode": [_video(128, Turn(text=128, queries=1, voters=0))],
    "decode-16": [_video(128, *[Turn(text=128, queries=1, voters=0)] * 16)],
    "long": [_video(1280, Turn(text=64, queries=64, voters=64))],
}
WITH_BACKWARD = ("train", "ragged")


def build(shape, heads, kv_heads, head_dim):
    """A float32 case on the CPU."""
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "frame_shape": (PATCHES, heads * head_dim)}
    return make_case(*pack(SHAPES[shape], TOP_K, PATCHES), **sizes, top_k=TOP_K)


def count_flops(case):
    """The products that each step cannot avoid. A key that both branches see counts once; a masked one, never."""
    voting = attending = 0
    for s in case.layout.segments:
        seen_by_all = len(s.lead) + len(s.video) + len(s.text) - s.queries
        voting += s.voters * seen_by_all + s.voters * (s.voters + 1) // 2
        attending += s.queries * (seen_by_all + len(s.keys)) + s.queries * (s.queries + 1) // 2
    product = 2 * case.q.shape[1] * case.q.shape[2]
    return {"scores": product * voting, "forward": 2 * product * attending, "backward": 5 * product * attending}
