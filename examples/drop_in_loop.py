"""Divid in a plain PyTorch loop: python examples/drop_in_loop.py [MODEL SAMPLES.jsonl]"""

import sys

import torch
from synthetic import make_task

import divid
from divid.training import VideoDataset, collate

name, samples = sys.argv[1:] or make_task()
loaded = divid.load(name, dtype="float32")
model, dataset = loaded.model.train(), VideoDataset(samples, loaded.processor)
model.tower.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for batch in torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=collate):
    loss = model(**batch).loss  # The model moves what it needs to its device.
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
