version: 1
output: run
model: {name: model}
data: {train: samples.jsonl, cache: false}
train: {steps: 4, global_batch: 2, device_batch: 2, learning_rate: 0.01, save_every: 2, keep_checkpoints: 2, log_every: 1, device: cpu, workers: 0}
