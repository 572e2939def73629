"""The whole model beside its rivals, after the paper's Tables 5 and 17. Weights are random.

A CPU runs 2 layers of the 1.5B and 1 of the tower, and scales the times up; the 7B is only counted there.
"""

import importlib.util
from dataclasses import replace
from functools import partial

import pytest
import torch

from divid.bench.llm import MODELS, answering, first_token
from divid.bench.models import LAYERS, TOWER_LAYERS, build, build_all, config_of, inputs_for, question_for
from divid.bench.setting import Setting
from divid.model.counting import count_flops
from divid.timing import model_clock, time_inside
from tests import tiny
from tests.model import launches

SIZES = {"1.5B": {}, "7B": {"heads": 28, "kv_heads": 4, "vocabulary": 152064}}
FEW_LAYERS = 2
TABLE_5_TFLOP = {"literal": 10.5, "slow_fast": 16.2, "full": 28.2}
LAZY, INT8 = {"shortlist": 32}, {"int8_tower": True}
LATENCIES = {  # Each row's settings, and the row that it is held against
    "Divid, lazy tower": (LAZY, "Divid, lazy tower"),
    "Slow-Fast, lazy tower": ({"framework": "slow_fast"} | LAZY, "Divid, lazy tower"),
    "Divid": ({}, "Divid, lazy tower"),
    "Slow-Fast": ({"framework": "slow_fast"}, "Divid, lazy tower"),
    "Full": ({"framework": "full"}, "Divid, lazy tower"),
    "Divid, lazy int8 tower": (LAZY | INT8, "Divid, lazy int8 tower"),
    "Full, int8 tower": ({"framework": "full"} | INT8, "Divid, lazy int8 tower"),
}


@pytest.fixture(params=SIZES)
def size(request, setting):
    if request.param == "7B" and not setting.on_gpu:
        pytest.skip("needs a GPU")
    return request.param


def count_questions(model):
    """The FLOPs of a further question on the encoded video, and of the same again, with the logits of both."""
    inputs, logits = inputs_for(model), []
    video = model.encode_video(**inputs)
    with model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output)):
        asked = [count_flops(model, **question_for(model), cache=video.fork(), logits_to_keep=1) for _ in "ab"]
    return [flops.total for flops in asked], logits


@pytest.mark.filterwarnings("ignore:.*back end")
def test_counted_flops(report):
    """On the meta device, which projects every frame at the first further question, as a GPU does."""
    for name, kind in MODELS.items():
        model = counted("1.5B", framework=kind)
        inputs = inputs_for(model)
        first, ((every_frame, seen), _) = count_flops(model, **inputs, logits_to_keep=1), count_questions(model)
        large = counted("7B", framework=kind)
        row = {"model": name, "rows": inputs["input_ids"].shape[1], "first token": first.total / 1e12}
        row |= {"of which attention": first.attention / 1e12}
        row |= {"7B, first token": count_flops(large, **inputs_for(large), logits_to_keep=1).total / 1e12}
        if kind in TABLE_5_TFLOP:
            row["linear layers, head on every row"] = count_flops(model, **inputs).linear / 1e12
            row["the paper's Table 5"] = TABLE_5_TFLOP[kind]
        report("Counted TFLOP of a first token", row)

        cases = {name: seen}
        if kind == "divid":
            assert seen <= 0.25e12
            new = count_questions(counted("1.5B", keyframe_memory_mb=0))[0][0]
            cases = {"Divid, keyframes seen before": seen, "Divid, 32 new keyframes in each layer": new}
            cases["Divid, projecting all 128 frames"] = every_frame
        for case, flops in cases.items():
            report("Counted TFLOP of a further question", {"model": case, "TFLOP": flops / 1e12})


def counted(size, **changes):
    setting = Setting(device=torch.device("meta"), dtype=torch.float32, **SIZES[size])
    return build(config_of(setting, **changes), setting)


@pytest.mark.filterwarnings("ignore:.*back end")
def test_counted_flops_are_those_of_a_real_run_with_fresh_logits():
    """A narrow model, with the paper's frames and keyframes."""
    real = Setting.of("cpu", heads=2, kv_heads=1, head_dim=64, vocabulary=512)
    meta = replace(real, device=torch.device("meta"))
    model = build(config_of(real, 3), real)
    kept, not_kept = (build(config_of(meta, 3, keyframe_memory_mb=mb), meta) for mb in (1024, 0))
    flops, logits = count_questions(model)
    assert flops == [count_questions(not_kept)[0][0], count_questions(kept)[0][1]]
    fresh = first_token(model, inputs_for(model)).logits[0]
    torch.testing.assert_close(logits, [fresh, fresh], atol=1e-5, rtol=0)


def test_counted_launches(report):
    """A narrow model launches what a wide one does. It is in bfloat16, as on a GPU, so that casts count."""
    setting = Setting.of("cpu", "bfloat16", heads=2, kv_heads=1, head_dim=64, vocabulary=512)
    for name in ("Divid", "Full"):
        models = [build(config_of(setting, n, framework=MODELS[name]), setting) for n in (2, LAYERS)]
        (_, shallow), (first, step) = (launches.of_answering(model, inputs_for(model)) for model in models)
        row = {"model": name, "first token": first.total(), "step of decoding": step.total()}
        row["each layer of a step"] = (step - shallow).total() // (LAYERS - 2)
        report("Counted launches", row)


def test_first_token(size, setting, report):
    for row in answering(replace(setting, **SIZES[size]), rounds=3 if setting.on_gpu else 2):
        report(f"The {size} LLM alone", row)


def decoding_seconds(request, frames):
    """None where PyAV is missing."""
    if importlib.util.find_spec("av") is None:
        return None
    from benchmarks.test_video_reading import three_minutes
    from divid.video import read_frames

    path = three_minutes(request.config)
    return model_clock(torch.device("cpu"))(lambda: read_frames(path, frames, size=(224, 224)))


def test_whole_wait(setting, small, report, request):
    """One call of the model on pixels, so a lazy row pays for the coarse tower, scouting and 32 frames in full."""
    layers, tower_layers = (LAYERS, TOWER_LAYERS) if setting.on_gpu else (FEW_LAYERS, 1)
    tower = {"vision_config": tiny.vision_config("blip_2_vision_model", image_size=64)} if small else {}
    configs = {
        name: config_of(setting, layers, tower_layers, **tower, **changes)
        for name, (changes, _) in LATENCIES.items()
        if not (setting.on_gpu and "int8_tower" in changes)
    }
    models, clock = build_all(configs, setting), model_clock(setting.device)
    inputs = {name: inputs_for(model, pixels=True) for name, model in models.items()}
    with torch.no_grad():
        for name, model in models.items():  # An int8 tower is quantised once, at its first use.
            model.tower(inputs[name]["pixel_values"][:1])

    def latency(name):
        """The seconds at full depth, and on a CPU those of them in the tower's layers."""
        model, outputs = models[name], []
        with (
            time_inside([model.tower.vision.encoder]) as in_tower,
            time_inside([model.model.layers[0]]) as in_layer,
        ):
            seconds = clock(lambda: outputs.append(first_token(model, inputs[name])))
        assert outputs[0].logits.isfinite().all()
        if model.config.shortlist:
            assert len(outputs[0].past_key_values.kv.frames.full.done) == min(32, setting.frames)
        if setting.on_gpu:
            return seconds, None
        left_out = (LAYERS - layers) * sum(in_layer) + (TOWER_LAYERS - tower_layers) * sum(in_tower)
        return seconds + left_out, TOWER_LAYERS / tower_layers * sum(in_tower)

    rounds = [{name: latency(name) for name in models} for _ in range(4 if setting.on_gpu else 1)]
    best = {name: min((taken[name] for taken in rounds), key=lambda pair: pair[0]) for name in models}
    decoding_s = None if small else decoding_seconds(request, setting.frames)
    total = {name: (decoding_s or 0) + seconds for name, (seconds, _) in best.items()}
    for name, (seconds, tower_s) in best.items():
        row = {"model": name, "decoding (s)": decoding_s}
        row |= {} if tower_s is None else {"tower's layers (s)": tower_s, "LLM and the rest (s)": seconds - tower_s}
        row |= {"total (s)": total[name], "against lazy Divid": total[name] / total[LATENCIES[name][1]]}
        report("Latency of a first token", row)


def saved_for_backward(model, run):
    """The loss, and the bytes of activations that its graph holds."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = run()
    for weight in model.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return loss, sum(storages.values())


def test_training_step(size, setting, device, race, report):
    """Forward, backward and AdamW on few layers, so that Full fits one card with no checkpointing."""
    setting, layers = replace(setting, **SIZES[size]), 4 if setting.on_gpu else FEW_LAYERS
    configs = {name: config_of(setting, layers, framework=kind) for name, kind in MODELS.items()}
    models = build_all(configs, setting)
    models["Divid"].tower.requires_grad_(False)
    inputs = {name: inputs_for(model, answered=True) for name, model in models.items()}
    weights = [weight for weight in models["Divid"].parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=0, fused=True)
    for weight in weights:  # So that no job pays for the optimizer's state.
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    activations, losses = {}, {}

    def step(name):
        loss, activations[name] = saved_for_backward(models[name], lambda: models[name].train()(**inputs[name]).loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[name] = loss.item()

    schedule = {"rounds": 5} if setting.on_gpu else {"rounds": 1, "warm_up": False}
    step_s = race({name: partial(step, name) for name in models}, clock=model_clock(device), **schedule)
    assert losses["Divid as written"] == pytest.approx(losses["Divid"], rel=1e-2)
    for name in models:
        row = {"model": name, "layers": layers, "step (s)": step_s[name]}
        row["against Divid"] = step_s[name] / step_s["Divid"]
        report(f"A training step of the {size}", row | {"activations (MB)": activations[name] / 1e6})
