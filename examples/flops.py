"""The language model's counted FLOPs beside the paper's Table 16. Nothing is computed, so it takes seconds."""

import warnings

import torch

from divid.bench.models import build, config_of, inputs_for
from divid.bench.setting import Setting
from divid.model.counting import count_flops
from divid.tables import markdown

# Each method's TFLOP in the paper, and budgets: the default, and the one whose count comes nearest to the paper's.
TABLE_16 = {
    "aks": (7.9, [32 / 128, 35 / 128]),
    "tome": (10.2, [16 / 64, 18 / 64]),
    "aim": (9.9, [16 / 64, 27 / 64]),
    "literal": (10.5, [None]),
    "divid": (None, [None]),
}


def main():
    warnings.filterwarnings("ignore", ".*back end")
    setting, rows = Setting(device=torch.device("meta"), dtype=torch.float32), []
    for framework, (paper, budgets) in TABLE_16.items():
        for budget in budgets:
            model = build(config_of(setting, framework=framework, budget=budget), setting)
            inputs = inputs_for(model)
            row = {"framework": framework, "budget": budget, "rows": inputs["input_ids"].shape[1]}
            row["first token"] = count_flops(model, **inputs, logits_to_keep=1).total / 1e12
            row["linear layers, head on every row"] = count_flops(model, **inputs).linear / 1e12
            rows.append(row | {"Table 16": paper})
    print(markdown(rows))


if __name__ == "__main__":
    main()
