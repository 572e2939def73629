"""Build all three subsets of TempGCap with small models.

python examples/tempgcap.py                 from clips that it cuts out of the demo's videos
python examples/tempgcap.py MOMENTS.jsonl   from your own samples, each with a video, spans and a query or caption
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from clips import NAMES, demo_clip

from divid.video.write import save_video

INPUT = Path("runs/tempgcap/input")

# The texts are model-labelled.
MOMENTS = [
    ("bigbuckbunny.mp4", 1.5, 4.0, "a rabbit stretches its arms"),
    ("bikes.mp4", 3.1, 4.0, "a white van drives past"),
    ("bikes.mp4", 7.5, 8.5, "someone walks past a parked bicycle"),
]
SEGMENTS = [
    ("bigbuckbunny.mp4", 0.0, 3.0),
    ("bikes.mp4", 3.1, 5.4),
    ("bikes.mp4", 7.5, 9.0),
    ("carphone_pristine.mp4", 0.0, 4.0),
]
CLIPS = [
    ("bigbuckbunny.mp4", 0.0, 1.8, "A big grey rabbit crawls out of its burrow and stands up."),
    ("bigbuckbunny.mp4", 1.8, 4.6, "A big grey rabbit stretches its arms in a sunny meadow."),
    ("bikes.mp4", 0.0, 1.2, "Seen from above, a long white roof slides along the road."),
    ("bikes.mp4", 1.2, 3.04, "A man in a suit walks between cars, and a taxi moves by."),
    ("bikes.mp4", 3.04, 5.48, "A van and a car pass a cyclist who waits at the kerb."),
    ("bikes.mp4", 5.48, 7.48, "Traffic moves down a city street behind an iron railing."),
    ("bikes.mp4", 7.48, 9.68, "Someone walks past a bicycle that leans on a wall."),
    ("carphone_pristine.mp4", 0.0, 4.0, "A young man with a red bow tie talks and pulls faces."),
]


def write_rows(name: str, rows: list[dict[str, object]]) -> None:
    (INPUT / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_inputs() -> None:
    """The videos, the clips cut from them, and the three files that train/tempgcap/small.yaml names."""
    INPUT.mkdir(parents=True, exist_ok=True)
    for name in NAMES:
        shutil.copy2(demo_clip(name), INPUT)
    clips: list[dict[str, object]] = []
    for video, start, end, caption in CLIPS:
        clip = f"clips/{Path(video).stem}_{start}_{end}.mp4"  # The name tells Sub2 where the clip came from.
        if not (INPUT / clip).exists():
            save_video(INPUT / clip, [{"path": INPUT / video, "start": start, "end": end}])
        clips.append({"video": clip, "caption": caption})
    write_rows("clips.jsonl", clips)
    write_rows("moments.jsonl", [{"video": video, "spans": [span], "query": text} for video, *span, text in MOMENTS])
    write_rows("segments.jsonl", [{"video": video, "spans": [span]} for video, *span in SEGMENTS])


def main() -> None:
    if len(sys.argv) > 1:
        sources = ["sub1.sources.0", "sub1.sources.1", "sub2.sources.0", "sub3.sources.0"]
        overrides = [f"{source}.annotations={json.dumps(sys.argv[1])}" for source in sources]
        overrides += ["output=runs/tempgcap/own", *sys.argv[2:]]
    else:
        make_inputs()
        overrides = []
    command = [sys.executable, "-m", "divid", "data", "tempgcap", "train/tempgcap/small.yaml", *overrides]
    sys.exit(subprocess.run(command, check=False).returncode)


if __name__ == "__main__":
    main()
