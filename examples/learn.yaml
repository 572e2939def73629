# A tiny Divid from scratch, on the task of synthetic.py.
output: runs/learn/divid
model:
  name: runs/synthetic/model
  random_weights: true
data:
  train: runs/synthetic/train.jsonl
  validation: runs/synthetic/test.jsonl
  cache: runs/synthetic/features
  cache_gb: null
train:
  steps: 500
  global_batch: 16
  device_batch: 16
  learning_rate: 3e-3
  adam_betas: [0.9, 0.98]
  device: cpu
  workers: 0
  log_every: 100
  validate_every: 0
  save_every: 0
