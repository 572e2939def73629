# LGMR from raw videos and text:
#   divid lgmr train videos data.train=train.jsonl data.validation=val.jsonl
# For ActivityNet Captions, add data.format=activitynet_captions data.videos=FOLDER.
output: runs/lgmr

model:
  # video_encoder and text_encoder choose other hub models than SigLIP and RoBERTa.
  steps_per_second: 1

train:
  epochs: 50
  global_batch: 16
  device_batch: 4
  learning_rate: 1e-4
