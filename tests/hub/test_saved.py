"""Whatever a user saves opens again, with a card."""

import json

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForImageTextToText, Trainer, TrainingArguments

import divid
from divid.hub.identity import checkpoint_id
from divid.model.loading import load_pretrained
from tests import tiny

OWN_CARD = "---\nlicense: mit\n---\n# Mine\n"


@pytest.fixture
def base(tmp_path):
    folder = tiny.save(tmp_path / "base")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: someone/vlm\n---\nA base.\n")
    return folder


@torch.no_grad()
def logits(model, processor):
    return model.eval()(**processor("Who?", tiny.clip())).logits


def assert_opens_as(folder, model, processor):
    loaded = divid.load(folder, device="cpu")
    torch.testing.assert_close(logits(loaded.model, loaded.processor), logits(model, processor), atol=1e-4, rtol=1e-4)
    return loaded


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    targets = r"model\.layers\..*\.[qkvo]_proj"
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_what_a_trainer_with_no_processor_saves_opens(base, tmp_path, lora):
    pytest.importorskip("accelerate")
    model, processor = load_pretrained(base, num_keyframes=3)
    before = logits(model, processor)
    model = with_lora(model, modules_to_save=["connector"]) if lora else model
    arguments = TrainingArguments(tmp_path / "run", max_steps=1, learning_rate=0.01, use_cpu=True, report_to=[])
    batch = dict(tiny.training_batch(processor, tiny.chat(tiny.clip(), "Who?", "A man.")))
    trainer = Trainer(model, arguments, data_collator=lambda _: dict(batch), train_dataset=[0])
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert not torch.allclose(logits(model, processor), before, atol=1e-2)
    for folder in ("saved", "run/checkpoint-1"):
        assert assert_opens_as(tmp_path / folder, model, processor).model.config.num_keyframes == 3
    with pytest.raises(ValueError, match=r"run: not a model.*the newest is .*checkpoint-1"):
        divid.load(tmp_path / "run")


def test_a_model_from_the_auto_class_is_saved_with_its_processor(base, tmp_path):
    AutoModelForImageTextToText.from_pretrained(base).save_pretrained(tmp_path / "again")
    assert_opens_as(tmp_path / "again", *tiny.build())


def test_a_processor_that_the_user_saved_first_stays(tmp_path):
    model, _ = tiny.build()
    divid.DividProcessor(tiny.tokenizer(), video_suffix="!").save_pretrained(tmp_path / "model")
    model.save_pretrained(tmp_path / "model")
    assert divid.load(tmp_path / "model").processor.video_suffix == "!"


def test_an_adapter_opens_from_anywhere_and_under_another(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, processor = load_pretrained("base")
    (tuned := with_lora(model)).save_pretrained("first")
    monkeypatch.chdir(base)
    merged = assert_opens_as(tmp_path / "first", tuned, processor).model
    assert not any("lora" in name for name in merged.state_dict())
    (tuned := with_lora(merged)).save_pretrained(tmp_path / "second")
    assert_opens_as(tmp_path / "second", tuned, processor)
    assert divid.load(tmp_path / "second", num_keyframes=1).model.config.num_keyframes == 1
    card = ModelCard.load(tmp_path / "second" / "README.md")
    assert (card.data.license, card.data.library_name) == ("apache-2.0", "peft")


def test_an_adapter_that_transformers_attached_opens(base, tmp_path):
    peft = pytest.importorskip("peft")
    model, processor = load_pretrained(base, num_keyframes=3)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert_opens_as(tmp_path / "adapter", model, processor)


def test_an_adapter_with_only_pefts_files_opens_with_a_warning(base, tmp_path):
    model, processor = load_pretrained(base)
    (tuned := with_lora(model)).save_pretrained(folder := tmp_path / "adapter")
    for file in [file for file in folder.iterdir() if not file.name.startswith("adapter_")]:
        file.unlink()
    with pytest.warns(UserWarning, match="loads with its default settings"):
        assert_opens_as(folder, tuned, processor)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda base, _: base.rename(base.with_name("moved")), "its base is missing; correct base_model_name"),
        (lambda base, _: tiny.build(1)[0].save_pretrained(base), "made on other weights"),
        (lambda _, at: edit(at / "adapter_config.json", base_model_name_or_path=str(at)), "over its own base"),
        (lambda _, at: edit(at / "adapter_config.json", r=4), "does not fit its base.*size mismatch"),
        (lambda _, at: edit(at / "adapter_config.json", target_modules=["up_proj"]), "it lacks model.layers"),
        (lambda _, at: edit(at / "adapter_config.json", target_modules=r"model.*q_proj"), "the base has no"),
        (lambda _, at: edit(at / "divid_adapter.json", format_version=99), "needs a newer Divid"),
        (lambda _, at: (at / "adapter_model.safetensors").write_bytes(b"\0" * 99), "weights are damaged"),
        (lambda _, at: (at / "adapter_model.safetensors").unlink(), "loads no pickle"),
        (lambda _, at: tiny.build()[0].save_pretrained(at), "both a model and an adapter"),
    ],
)
def test_a_bad_adapter_is_named_with_the_cause(base, tmp_path, spoil, message):
    with_lora(load_pretrained(base)[0]).save_pretrained(tmp_path / "broken")
    spoil(base, tmp_path / "broken")
    with pytest.raises((ValueError, FileNotFoundError), match=f"broken.*{message}"):
        divid.load(tmp_path / "broken")


def test_the_card_has_the_base_the_licence_the_settings_and_lines_that_run(base, tmp_path, monkeypatch):
    from divid.video.write import write_video

    load_pretrained(base, num_keyframes=3)[0].save_pretrained(tmp_path / "path/to/this/folder")
    card = ModelCard.load(tmp_path / "path/to/this/folder/README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", ["someone/vlm"])
    assert "| `base` | apache-2.0 |" in card.text
    assert "| `num_keyframes` | 3 |" in card.text
    assert str(tmp_path) not in card.content
    monkeypatch.chdir(tmp_path)
    write_video("clip.mp4", tiny.clip().frames, 2)
    exec(code := card.text.split("```")[1].removeprefix("python\n"), {})
    assert len(code.splitlines()) == 3


def test_no_licence_is_guessed_and_none_outlives_its_model(base, tmp_path):
    load_pretrained(base)[0].save_pretrained(tmp_path / "out")
    (base / "README.md").unlink()
    load_pretrained(base)[0].save_pretrained(tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.license is None
    assert "| `base` | Not known" in card.text


@pytest.mark.parametrize(
    "change",
    [
        lambda _: OWN_CARD,
        lambda _: "---\nlicense: mit\n---\n",
        lambda _: "---\n: [\n---\nNot YAML.",
        lambda ours: ours.replace("# A Divid", "# My Divid"),
        lambda ours: ours.replace("tags:", "license: mit\ntags:"),
        lambda ours: ours + "\nMore.\n",
    ],
)
def test_a_users_own_card_stays(tmp_path, change):
    model, _ = tiny.build()
    model.save_pretrained(tmp_path)
    (card := tmp_path / "README.md").write_text(own := change(card.read_text()))
    model.save_pretrained(tmp_path)
    assert card.read_text() == own


def test_the_card_and_the_code_are_no_part_of_a_folders_identity(base):
    before = checkpoint_id(str(base), also=(".jinja", ".model"))
    (base / "README.md").unlink()
    (base / "auto_divid.py").unlink()
    assert checkpoint_id(str(base), also=(".jinja", ".model")) == before
