"""Divid in a stock transformers.Trainer: python examples/drop_in_trainer.py [MODEL SAMPLES.jsonl]"""

import sys

from synthetic import make_task
from transformers import Trainer, TrainingArguments

import divid
from divid.training import VideoDataset, collate

name, samples = sys.argv[1:] or make_task()
loaded = divid.load(name, dtype="float32")
model, processor = loaded.model, loaded.processor
model.tower.requires_grad_(False)
model.config.writes_timestamps = True  # `ground` will read the spans that it learns to write.

arguments = TrainingArguments("runs/drop_in_trainer", num_train_epochs=1, learning_rate=1e-3, logging_steps=10)
dataset = VideoDataset(samples, processor)
trainer = Trainer(model, arguments, data_collator=collate, train_dataset=dataset, processing_class=processor)
trainer.train()
trainer.save_model()
