# LGMR on SynopGround's features, at the supplement's sizes. The supplement gives no optimiser settings,
# and these have not been tried on the real data.
output: runs/lgmr-synopground

data:
  format: synopground
  train: data/synopground/train.jsonl
  validation: data/synopground/val.jsonl
  video_features: [data/synopground/slowfast, data/synopground/clip, data/synopground/ocr]
  text_features: data/synopground/text

model:
  video_widths: [2304, 768, 768]
  text_width: 768
  localization_weight: 1.0
  attention_weight: 0.2

train:
  epochs: 50
  global_batch: 16
  device_batch: 4
  learning_rate: 1e-4
