"""transformers' own pipeline and Trainer, on a Divid model."""

import numpy as np
import pytest
import torch
from transformers import Trainer, TrainingArguments, pipeline

from divid.data import Sample
from divid.inference import VideoModel
from divid.model import from_vlm
from divid.model.loading import save_pretrained
from divid.video.write import write_video
from tests import tiny
from tests.model import qwen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    for seed, frames in enumerate((12, 4, 9)):
        write_video(folder / f"{seed}.mp4", tiny.clip(seed, frames).frames, 2)
    tiny.save(folder / "model")
    return folder


@pytest.fixture(scope="module")
def pipe(folder):
    return pipeline("image-text-to-text", model=folder / "model", device="cpu")


def new_tokens(results):
    return [result[0]["generated_token_ids"][-5:].tolist() for result in results]


def test_the_pipeline_answers_as_ask_does(folder, pipe):
    (result,) = pipe(tiny.chat(str(folder / "0.mp4"), "Who?"), max_new_tokens=8, processor_kwargs={"num_frames": 4})
    video = VideoModel(pipe.model, pipe.processor).open(folder / "0.mp4", frames=4)
    assert result["generated_text"][-1]["role"] == "assistant"
    assert result["generated_text"][-1]["content"].strip() == video.ask("Who?", max_new_tokens=8).text != ""


@pytest.mark.parametrize("oblong", [False, True])
def test_a_batch_gives_each_chat_its_own_video(folder, pipe, tmp_path, oblong):
    if oblong:
        qwen.save("qwen2_5_vl", tmp_path / "vlm")
        save_pretrained(*from_vlm(tmp_path / "vlm", **qwen.SMALL), tmp_path / "divid")
        pipe = pipeline("image-text-to-text", model=tmp_path / "divid", device="cpu")
    chats = [tiny.chat(str(folder / f"{seed}.mp4"), "Who?" * (1 + seed)) for seed in (0, 1, 2, 0)]
    options = {"max_new_tokens": 5, "return_tensors": True}
    alone = new_tokens(pipe(chats, **options))
    assert new_tokens(pipe(chats, batch_size=3, **options)) == alone
    assert len(set(map(tuple, alone))) == 3


def test_an_answer_that_has_begun_is_continued(folder, pipe):
    inputs = pipe.processor("Who?", str(folder / "0.mp4"))
    begun = torch.cat([inputs["input_ids"], torch.tensor([pipe.tokenizer.encode("A m")])], dim=1)
    inputs |= {"input_ids": begun, "attention_mask": torch.ones_like(begun)}
    inputs["voter_mask"] = torch.nn.functional.pad(inputs["voter_mask"], (0, 3))
    (result,) = pipe(tiny.chat(str(folder / "0.mp4"), "Who?", "A m"), max_new_tokens=5, return_tensors=True)
    assert result["generated_token_ids"].tolist() == pipe.model.generate(**inputs, max_new_tokens=5)[0].tolist()


def test_what_the_processor_cannot_do_is_refused(pipe):
    with pytest.raises(ValueError, match="processor_kwargs has 'fps'"):
        pipe(tiny.chat(tiny.clip(), "Who?"), processor_kwargs={"fps": 2})
    with pytest.raises(ValueError, match="ends with the assistant"):
        pipe(tiny.chat(tiny.clip(), "Who?"), continue_final_message=True)


@pytest.mark.parametrize("settings", [{}, tiny.JOINT], ids=["paper", "lazy"])
def test_trainer_gives_compute_metrics_and_predict_the_logits(folder, tmp_path, settings):
    pytest.importorskip("accelerate")
    from divid.training import VideoDataset, collate

    def compute_metrics(given):
        logits, labels = torch.from_numpy(given.predictions[:, :-1]), torch.from_numpy(given.label_ids[:, 1:])
        return {"by_hand": torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels).item()}

    model, processor = tiny.build(**settings)
    samples = [
        Sample(id=str(n), video=str(folder / f"{n % 3}.mp4"), query="it" * (n + 1), spans=[(0, 1)]) for n in range(5)
    ]
    data = VideoDataset(samples, processor, samples_per_video=1)
    arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=2, use_cpu=True, report_to=[])
    trainer = Trainer(model, arguments, data_collator=collate, eval_dataset=data, compute_metrics=compute_metrics)
    loss = model(**collate([data[n] for n in range(5)])).loss.item()
    assert trainer.evaluate()["eval_by_hand"] == pytest.approx(loss, rel=1e-4)
    predicted = trainer.predict(data)
    assert predicted.predictions.shape == (*predicted.label_ids.shape, tiny.VOCABULARY)
    assert np.count_nonzero(predicted.label_ids != -100, axis=1).astype(bool).tolist() == [True] * 5


@torch.no_grad()
def test_a_loop_that_sums_the_loss_is_spared_the_logits():
    model, processor = tiny.build()
    batch = tiny.training_batch(processor, tiny.chat(tiny.clip(), "Who?", "A man."))
    assert model(**batch, num_items_in_batch=1).logits is None
    assert model(**batch, logits_to_keep=1).logits.shape[1] == 1
