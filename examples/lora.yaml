# Fit the default model to a dozen samples on a CPU, to see a real model learn to write timestamps:
#   divid train examples/lora.yaml data.train=samples.jsonl data.validation=samples.jsonl
# Scoring the training samples shows the fit, and says nothing about other videos.
version: 1
base: ../train/lora.yaml
output: runs/lora_fit
model:
  num_frames: 8  # A quarter of the model's own, for the sake of time.
  num_keyframes: 2
tune:
  projectors: false
train:
  steps: 66
  global_batch: 1
  learning_rate: 2e-3
  schedule: linear
  warmup: 0.06
  adam_betas: [0.8, 0.95]
  gradient_checkpointing: false
  workers: 0
  log_every: 3
  validate_first: true
