# All three subsets with small models, for a CPU. `python examples/tempgcap.py` makes these inputs and runs it.
version: 1
output: runs/tempgcap/data
threads: 2
check_frames: 8

models:
  captioner: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  judge: HuggingFaceTB/SmolLM2-135M-Instruct
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  visual_encoder: facebook/dinov2-small

sub1:
  frames: 2
  prompt: Describe the video in two sentences.  # Asked for detail, a model this small invents it.
  max_new_tokens: 80
  sources:
    - {name: Moments, annotations: runs/tempgcap/input/moments.jsonl}
    - {name: Segments, annotations: runs/tempgcap/input/segments.jsonl, recaption: true}

sub2:
  sources:
    - {name: Clips, annotations: runs/tempgcap/input/clips.jsonl}

sub3:
  sources:
    - {name: Clips, annotations: runs/tempgcap/input/clips.jsonl}
