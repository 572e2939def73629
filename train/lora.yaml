# Teach the default model to say when things happen in your own videos, on one small GPU or a CPU:
#   divid train lora data.train=samples.jsonl
version: 1
output: runs/lora
tune:
  lora: 16
  connector: false  # A converted VLM's is aligned already.
train:
  epochs: 10
  global_batch: 4
  device_batch: 1
  learning_rate: 3e-4
  gradient_checkpointing: true
  validate_every: 100
  save_every: 100
