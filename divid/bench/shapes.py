"""The shapes that the operators are timed on."""

from functools import lru_cache

from divid.bench.setting import Setting
from divid.ops.cases import Case, Turn, Video, make_case, pack

TOP_K, PATCHES = 32, 64
LEAD_TOKENS, TIMESTAMP_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 16, 7, 64, 192
WITH_BACKWARD = ("train", "ragged")


def videos_of(frames: int = 128) -> dict[str, list[Video]]:
    """Each shape, by name."""

    def video(frames: int, *turns: Turn) -> Video:
        return Video(lead=LEAD_TOKENS, frames=frames, stamp_rows=TIMESTAMP_TOKENS, frame_rows=16, turns=turns)

    prompt, step = Turn(text=64, queries=64, voters=64), Turn(text=128, queries=1, voters=0)
    return {
        "prompt": [video(frames, prompt)],
        "train": [video(frames, Turn(text=256, queries=256, voters=64))],
        "ask-many": [video(frames, *[Turn(text=48, queries=48, voters=48)] * 16)],
        "ragged": [video(max(frames * (i + 1) // 8, 1), Turn(20 + 54 * i, 20 + 54 * i, 20)) for i in range(8)],
        "decode": [video(frames, step)],
        "decode-16": [video(frames, *[step] * 16)],
        "long": [video(10 * frames, prompt)],
    }


@lru_cache(maxsize=1)
def case_for(shape: str, setting: Setting) -> Case:
    """Random inputs of one shape, on the setting's device."""
    case = make_case(
        *pack(videos_of(setting.frames)[shape], TOP_K, PATCHES),
        heads=setting.heads,
        kv_heads=setting.kv_heads,
        head_dim=setting.head_dim,
        frame_shape=(PATCHES, setting.hidden),
        top_k=TOP_K,
    )
    return case.to(setting.device, setting.dtype)
