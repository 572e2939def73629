# LGMR from raw videos and text:
#   divid lgmr train lgmr/videos data.train=train.jsonl data.validation=val.jsonl
# For ActivityNet Captions, add data.format=activitynet_captions data.videos=FOLDER.
output: runs/lgmr

model:
  video_encoder: google/siglip-base-patch16-224
  text_encoder: FacebookAI/roberta-base
  steps_per_second: 1

train:
  epochs: 50
  global_batch: 16
  device_batch: 4
  learning_rate: 1e-4
