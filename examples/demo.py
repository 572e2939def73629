"""Ask the default model about a real clip: `python examples/demo.py [VIDEO [QUESTION]]`."""

import sys
from collections import Counter

from clips import demo_clip

import divid

path, question = [*sys.argv[1:], "", ""][:2]
question = question or "Describe this video in one sentence."
model = divid.load()
try:
    video = model.open(path or demo_clip(), frames=None if path else 16, cache=True)  # The clip lasts five seconds.
except (ValueError, OSError) as error:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(2)

print(f"Question:  {question}\nAnswer:    ", end="", flush=True)
answer = video.ask(question, stream=lambda text: print(text, end="", flush=True))

votes = Counter(time for layer in answer.keyframes for time in layer)
favourites = ", ".join(f"{time:.1f}" for time in sorted(dict(votes.most_common(len(answer.keyframes[0])))))
print(f"\nKeyframes: {favourites} s (chosen most over {len(answer.keyframes)} layers)")
print(f"Back end:  {model.backend}" + (" (plain PyTorch)" if model.backend == "torch" else " (native kernels)"))
