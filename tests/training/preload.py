"""What the fork server of `runs.launch` imports once for all its processes."""

import importlib
import os

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}

for module in ("divid.training.run", "tests.training.runs", "deepspeed", "peft", "divid.training.grpo_trainer"):
    importlib.import_module(module)
