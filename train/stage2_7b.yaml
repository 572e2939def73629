# Stage II of the paper (Section 4.1, Appendix C, Table 20): instruction tuning of all but the tower.
# The paper used 32 GPUs, which makes 4 passes a step. Any number that divides 128 trains on the same batches.
version: 1
output: runs/stage2_7b
model:
  name: runs/stage1_7b
  num_frames: 128
  num_keyframes: 32
  temporal_grid: 4
  keyframe_grid: 8
tune:
  tower: false  # true is the last row of Table 11.
data:
  train:
    - data/tempgcap/samples.jsonl
    - {file: data/didemo.jsonl, task: grounding, repeat: 3}
    - {file: data/activitynet_captions.jsonl, task: grounding, repeat: 3}
    - data/llava_video.jsonl
    - data/deve_qa.jsonl
    - {file: data/deve_qa.jsonl, task: grounding}
  # 1 gives the paper's batches. With more, a step still reads 128 videos but learns from more samples of each,
  # so an epoch takes far fewer steps.
  samples_per_video: 1
  max_length: 8192
  grow_max_length: true  # With model.framework=full, the frames alone take 8,192 tokens.
  max_bad_samples: 2000  # About one in a thousand.
  cache: false  # It pays where it holds most videos, at 23 MB each: give a folder here, and cache_gb.
train:
  epochs: 1
  global_batch: 128
  device_batch: 1
  learning_rate: 2e-5
  schedule: cosine
  warmup: 0.03
  weight_decay: 0
  precision: bf16
  deepspeed: zero2
  gradient_checkpointing: true
  workers: 8
  timeout_s: 7200  # One node may take long over the model and the list of samples.
  report_to: tensorboard
