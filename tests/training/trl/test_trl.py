"""TRL's own trainers on a Divid model. The reference is always the plain model, on one sequence at a time."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import trl
from datasets import Dataset
from peft import LoraConfig

import divid
from divid.data import Prediction, Prompts, Sample
from divid.evaluation import Benchmark, score
from divid.model import from_vlm
from divid.training.trl import DPOTrainer, GRPOTrainer, SFTTrainer, format_reward, iou_reward, to_dataset
from tests import tiny
from tests.evaluation.runs import parrot
from tests.model import qwen
from tests.model.test_conversion import make_smolvlm, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|these weights)")

GROUP = 3
SMALL_VLM = {"dtype": "float32", "num_frames": 6, "shortlist": 3, "num_keyframes": 2}
QUESTIONS = [("0.mp4", "When?"), ("1.mp4", "And when does it rain?"), ("0.mp4", "Who?"), (None, "Say it")]


@pytest.fixture
def config(tmp_path):
    """One step of plain gradient descent, so that each weight moves by its gradient."""

    def config(kind, **changes):
        quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
        descent = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
        return kind(tmp_path / "out", **quiet | descent | {"max_steps": 1} | changes)

    return config


def chat(workspace, video, *texts):
    return tiny.chat(video and str(workspace / video), *texts)


def lora():
    return LoraConfig(r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["router"], init_lora_weights=False)


def log_probs(model, processor, prompt, tokens, temperature=1.0):
    """Of `tokens` after a prompt, from all logits of that sequence alone."""
    inputs = dict(processor.apply_chat_template(prompt, add_generation_prompt=True, tokenize=True))
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([tokens])], 1)
    inputs["voter_mask"] = F.pad(inputs["voter_mask"], (0, len(tokens)))
    logits = model(**inputs | {"attention_mask": None}).logits[0, -len(tokens) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]


def answer(processor, text):
    return processor.tokenizer(text + "<|im_end|>").input_ids


def assert_one_step_down(trained, before, loss):
    loss.backward()
    moved = 0
    for (name, weight), old in zip(trained.named_parameters(), before.parameters(), strict=True):
        gradient = torch.zeros_like(old) if old.grad is None else old.grad
        torch.testing.assert_close(
            old - weight, gradient, atol=2e-5, rtol=1e-3, msg=lambda text, name=name: name + text
        )
        moved += bool(gradient.abs().max() > 1e-3)
    assert moved > 3


def count_frames(model):
    """A list that gets the number of frames of each call of the tower."""
    seen = []
    model.tower.vision.embeddings.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    return seen


def count_tokens(model):
    """A list that gets, for each call with gradients, the tokens that the decoder runs, apart from keyframes."""
    seen = []

    def hook(module, inputs):
        if torch.is_grad_enabled() and inputs[1].kv_wanted is None:
            seen.append(len(inputs[0].tokens))

    model.model.register_forward_pre_hook(hook)
    return seen


def video_tokens(processor, workspace, video):
    return int(processor("?", workspace / video)["video_layout"][0, :2].sum())


def test_sft_follows_the_gradient_of_the_models_own_loss(workspace, config, tmp_path):
    model, processor = tiny.build()
    before = copy.deepcopy(model)
    chats = [
        chat(workspace, "0.mp4", "Hi", "Hello", "And then?", "It rains on."),
        chat(workspace, "1.mp4", "Who?", "A"),
        chat(workspace, None, "Say a lot", "A much longer answer than the others"),
        chat(workspace, "0.mp4", "What?", "Noise."),
    ]
    rows = Dataset.from_list([{"messages": messages} for messages in chats], on_mixed_types="use_json")
    args = config(trl.SFTConfig, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer = SFTTrainer(model, args, train_dataset=rows, processing_class=processor)
    loss = before(**tiny.training_batch(processor, *chats)).loss
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    trainer.train()
    assert_one_step_down(model, before, loss)
    trainer.save_model(tmp_path / "saved")
    loaded = divid.load(tmp_path / "saved", dtype="float32")
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict())
    assert loaded.processor.chat_template == loaded.processor.tokenizer.chat_template == tiny.CHATML


def test_sft_learns_only_the_completion_of_a_sample_and_takes_a_models_name(workspace, config):
    model, processor = tiny.build()
    rows = to_dataset(workspace / "train.jsonl", processor.prompts)
    args = config(trl.SFTConfig, per_device_train_batch_size=8)
    trainer = SFTTrainer(
        str(workspace / "model"), args, train_dataset=rows, peft_config=LoraConfig(target_modules=["q_proj"])
    )
    answers = [answer(processor, row["completion"][0]["content"][0]["text"]) for row in rows]
    with torch.no_grad():
        each = [log_probs(model, processor, row["prompt"], own) for row, own in zip(rows, answers, strict=True)]
    assert trainer.train().training_loss == pytest.approx(-torch.cat(each).mean().item(), rel=1e-5)
    assert not trainer.model.config.writes_timestamps


@pytest.mark.parametrize("peft", [False, True])
def test_dpo_follows_the_gradient_of_its_loss_and_a_pair_shares_its_video(workspace, config, peft):
    model, processor = tiny.build(**tiny.LAZY if peft else {})
    reference = copy.deepcopy(model) if peft else tiny.build(1)[0]
    pairs = [("0.mp4", "When?", "Now", "Much later"), ("1.mp4", "Who is it?", "A man", "No")]
    rows = [{"video": str(workspace / v), "prompt": q, "chosen": a, "rejected": b} for v, q, a, b in pairs]
    args = config(trl.DPOConfig, per_device_train_batch_size=1, gradient_accumulation_steps=2, beta=0.2)
    options = {"peft_config": lora()} if peft else {"ref_model": reference}
    trainer = DPOTrainer(model, args=args, train_dataset=Dataset.from_list(rows), processing_class=processor, **options)
    before, seen = copy.deepcopy(trainer.model), count_tokens(model)
    trainer.train()

    losses, shared = [], []
    for video, question, *texts in pairs:
        prompt, answers = chat(workspace, video, question), [answer(processor, text) for text in texts]
        with torch.no_grad():
            old = [log_probs(reference, processor, prompt, own).sum() for own in answers]
        new = [log_probs(before, processor, prompt, own).sum() for own in answers]
        losses.append(-F.logsigmoid(0.2 * (new[0] - old[0] - new[1] + old[1])))
        apart = 2 * processor(question, workspace / video)["input_ids"].shape[1] + sum(map(len, answers))
        shared.append(apart - video_tokens(processor, workspace, video))
    assert_one_step_down(trainer.model, before, sum(losses) / 2)
    assert sorted(seen) == sorted(shared)


def test_dpo_starts_level_with_its_reference_and_finds_an_implicit_prompt(workspace, config):
    model, processor = tiny.build(int8_tower=True)  # A tower that learns runs in floats, and so must the reference's.
    row = {name: chat(workspace, "0.mp4", "Who?", text) for name, text in (("chosen", "A"), ("rejected", "B"))}
    rows = Dataset.from_list([row], on_mixed_types="use_json")
    trainer = DPOTrainer(model, args=config(trl.DPOConfig, max_steps=2), train_dataset=rows, processing_class=processor)
    trainer.train()
    first, second = trainer.state.log_history[:2]
    assert abs(first["rewards/chosen"]) < 1e-6 < second["rewards/margins"]
    assert model.config.int8_tower


class Watched(GRPOTrainer):
    """Keeps the last round, with the log-probabilities that `generate` sampled from."""

    def _generate_and_score_completions(self, rows):
        steps = []
        hook = self.model.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits))
        self.rows, self.round = rows, super()._generate_and_score_completions(rows)
        hook.remove()
        every = (torch.stack(steps, 1).float() / self.temperature).log_softmax(-1)
        self.sampled, self.in_loss = every.gather(2, self.round["completion_ids"][..., None])[..., 0], []
        return self.round

    def _get_per_token_logps_and_entropies(self, *args, **options):
        found = super()._get_per_token_logps_and_entropies(*args, **options)
        if torch.is_grad_enabled():
            self.in_loss.append(found[0].detach())
        return found


def token_sum(completion_ids, **columns):
    return [float(sum(tokens) % 7) for tokens in completion_ids]


def grpo(workspace, config, model, processor, peft_config=None, **changes):
    model.generation_config.eos_token_id = [2, *range(200, 250)]  # Completions then end at different lengths.
    rows = [{"prompt": question, "video": video and str(workspace / video)} for video, question in QUESTIONS]
    sizes = {"num_generations": GROUP, "per_device_train_batch_size": 2 * GROUP, "gradient_accumulation_steps": 2}
    args = config(trl.GRPOConfig, **sizes | {"max_completion_length": 5, "shuffle_dataset": False} | changes)
    options = {"processing_class": processor, "peft_config": peft_config}
    return Watched(model, token_sum, args, train_dataset=Dataset.from_list(rows), **options)


@pytest.mark.parametrize("kind", ["whole", "frozen tower", "random keyframes", "lazy with PEFT", "converted", "qwen"])
def test_grpo_has_the_log_probs_of_sampling_and_the_gradient_of_repeated_videos(workspace, config, tmp_path, kind):
    model, processor = tiny.build(
        **{"lazy with PEFT": tiny.LAZY, "random keyframes": {"selection": "importance"}}.get(kind, {})
    )
    if kind == "converted":
        saved(make_smolvlm()[0], tmp_path / "vlm")
        loaded = divid.load(tmp_path / "vlm", device="cpu", **SMALL_VLM)
        model, processor = loaded.model.requires_grad_(True), loaded.processor
        assert model.config.shortlist and model.config.int8_tower
    if kind == "qwen":
        qwen.save("qwen2_5_vl", tmp_path / "vlm")
        model, processor = from_vlm(tmp_path / "vlm", shortlist=0, int8_tower=False, num_keyframes=2, **qwen.SMALL)
    model.tower.requires_grad_(kind not in ("frozen tower", "qwen"))
    reference = copy.deepcopy(model)
    trainer = grpo(workspace, config, model, processor, lora() if "PEFT" in kind else None, beta=0.3, temperature=0.7)
    with torch.no_grad():
        for name, weight in model.named_parameters():  # Away from the reference, or the KL has no gradient.
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad * ("tower" not in name)
    before = copy.deepcopy(trainer.model)
    before.tower.int8 = reference.tower.int8 = False
    trainer.train()

    real = trainer.round["completion_mask"].bool()
    assert len(set(real.sum(1).tolist())) > 1
    torch.testing.assert_close(torch.cat(trainer.in_loss)[real], trainer.sampled[real], atol=1e-4, rtol=0)
    completions = [tokens[mask].tolist() for tokens, mask in zip(trainer.round["completion_ids"], real, strict=True)]
    rewards = torch.tensor(token_sum(completions)).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    loss = 0
    for row, (tokens, advantage) in enumerate(zip(completions, advantages.flatten(), strict=True)):
        prompt = chat(workspace, *QUESTIONS[row // GROUP])
        new = log_probs(before, processor, prompt, tokens, 0.7)
        with torch.no_grad():
            old = log_probs(reference, processor, prompt, tokens, 0.7)
        kl = (old - new).exp() - (old - new) - 1
        loss += ((new - new.detach()).exp() * (0.3 * kl - advantage)).sum() / real.sum()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert trainer.state.log_history[0]["kl"] > 1e-4
    assert_one_step_down(trainer.model, before, loss)


def test_grpo_shows_a_frozen_tower_each_video_once_and_keeps_a_group_in_one_pass(workspace, config):
    model, processor = tiny.build()
    model.tower.requires_grad_(False)
    frames, rows = count_frames(model), count_tokens(model)
    trainer = grpo(
        workspace, config, model, processor, beta=0.1, per_device_train_batch_size=GROUP, gradient_accumulation_steps=4
    )
    trainer.train()
    assert sum(frames) == 6 + 4
    apart = (trainer.round["prompt_mask"].sum(1) + trainer.round["completion_mask"].sum(1)).view(-1, GROUP).sum(1)
    videos = torch.tensor([video_tokens(processor, workspace, video) if video else 0 for video, _ in QUESTIONS])
    assert rows == (apart - (GROUP - 1) * videos).tolist()


def test_grpo_reuses_a_round_across_steps_and_evaluations_in_bfloat16(workspace, config):
    model, processor = tiny.build()
    more = {"num_iterations": 2, "max_steps": 2, "learning_rate": 1e-9, "bf16": True, "beta": 0.1}
    more |= {"sync_ref_model": True, "mask_truncated_completions": True, "per_device_eval_batch_size": GROUP}
    trainer = grpo(workspace, config, model, processor, **more)
    trainer._generate_and_score_completions = lambda rows: GRPOTrainer._generate_and_score_completions(trainer, rows)
    trainer.in_loss, trainer.eval_dataset = [], trainer.train_dataset.select([1])
    trainer.args.eval_strategy, trainer.args.eval_steps = "steps", 1
    trainer.train()
    assert sum("eval_reward" in line for line in trainer.state.log_history) == 2
    torch.testing.assert_close(trainer.in_loss[:2], trainer.in_loss[2:], atol=1e-3, rtol=0)
    assert trainer.state.log_history[0]["kl"] < 1e-6


def test_grpo_takes_a_pass_whose_completions_are_all_cut_off(workspace, config):
    model, processor = tiny.build()
    before = copy.deepcopy(model.state_dict())
    never_ending = {"generation_kwargs": {"min_new_tokens": 2}, "max_completion_length": 2}
    grpo(workspace, config, model, processor, mask_truncated_completions=True, **never_ending).train()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "row", "changes", "message"),
    [
        ("SFT", {"text": "a"}, {}, "has the columns 'text'; it needs 'prompt' and 'completion', or 'messages'"),
        ("SFT", {"prompt": "a", "completion": "b", "image": "a.png"}, {}, "does not read the column 'image'; give"),
        ("SFT", {"prompt": "a", "completion": "b"}, {"packing": True}, "packing does not work with Divid"),
        ("SFT", {"prompt": "a", "completion": "b"}, {"max_length": 9}, "max_length is 9; Divid cuts nothing off"),
        ("SFT", {"messages": tiny.chat(None, "a")}, {}, "does not end with the assistant's message"),
        ("DPO", {"prompt": "a", "chosen": "b", "rejected": "c", "video": "no.mp4"}, {}, "no.mp4"),
        ("GRPO", {"prompt": "a", "videos": ["a.mp4"]}, {}, "does not read the column 'videos'"),
        ("GRPO", {"prompt": "a"}, {"use_vllm": True}, "use_vllm does not work with Divid"),
    ],
)
def test_what_cannot_work_is_refused(config, kind, row, changes, message):
    model, processor = tiny.build()
    make = {"SFT": SFTTrainer, "DPO": DPOTrainer, "GRPO": lambda model, **given: GRPOTrainer(model, token_sum, **given)}
    args, rows = config(getattr(trl, f"{kind}Config"), **changes), Dataset.from_list([row])
    with pytest.raises((ValueError, OSError), match=re.escape(message)):
        make[kind](model, args=args, train_dataset=rows, processing_class=processor).train()


def test_a_row_keeps_its_samples_window_and_parts(workspace):
    _, processor = tiny.build()
    parts = [{"path": str(workspace / "0.mp4"), "end": 2}, str(workspace / "1.mp4")]
    samples = [
        Sample(id="window", video=workspace / "2.mp4", start=3, end=6, query="a", spans=[(4, 5)]),
        Sample(id="parts", video=parts, caption="a", spans=[(1, 3)]),
    ]
    window, joined = to_dataset(samples, processor.prompts)
    times = [re.findall(r"(\d)\.0s", processor.apply_chat_template(row["prompt"])) for row in (window, joined)]
    assert times == [list("345"), list("012345")]
    assert (window["spans"], joined["spans"]) == ([[4, 5]], [])


@pytest.mark.filterwarnings("ignore:.*lack a readable span")
def test_the_mean_iou_reward_is_the_miou_of_the_scorer(tmp_path):
    texts = ["From 2.0 to 6.0 seconds.", "from 9 to 11 s, and 0 to 4 s", "no idea", "<think>0 to 4 s</think> 3 to 1 s"]
    spans = [[[0, 4], [8, 12]]] * 4
    rewards = iou_reward([[{"role": "assistant", "content": text}] for text in texts], spans=spans)
    assert rewards == pytest.approx([1 / 3, 0.5, 0, 0.5])
    samples = [Sample(id=str(index), video="v.mp4", query="q", spans=own) for index, own in enumerate(spans)]
    predictions = [Prediction(str(index), text=text) for index, text in enumerate(texts)]
    assert score(Benchmark("samples", "all", tmp_path, samples), predictions).metrics["mIoU"] == pytest.approx(100 / 3)
    assert iou_reward(texts[:2], spans=[[], None]) == [None, None]
    with pytest.raises(ValueError, match=r"spans are \[0, 4\]; they must be pairs"):
        iou_reward(texts[:1], spans=[[0, 4]])


def test_the_format_reward_knows_the_models_wording_or_a_pattern():
    prompts = Prompts(span="[{start:.1f}, {end:.1f}]")
    one, two = prompts.answer_grounding([(1, 20)]), prompts.answer_grounding([(1, 2), (3, 4.5)])
    evidence = prompts.answer_question("B", [(1, 2)])
    reward = format_reward(prompts)
    assert reward([f" {one}", two, f"{one} Or not.", "From 1.0 to 2.0 seconds.", "", evidence]) == [1, 1, 0, 0, 0, 0]
    columns = {"task": ["grounded_qa", "grounded_qa", "qa"], "spans": [[[1, 2]], [[1, 2]], []]}
    assert reward([evidence, one, "B"], **columns) == [1, 0, None]
    thinking = format_reward(r"<think>.*</think>\s*<answer>.*</answer>")
    assert thinking(["<think>a\nb</think> <answer>c</answer>", "<answer>c</answer>"], spans=[[], []]) == [1, 0]


def test_a_model_that_is_seen_to_write_spans_is_saved_as_one(workspace, config, tmp_path):
    loaded = parrot("From 1 to 3 s.")
    rows = to_dataset(workspace / "train.jsonl", loaded.processor.prompts)
    trainer = SFTTrainer(loaded.model, config(trl.SFTConfig), train_dataset=rows, processing_class=loaded.processor)
    trainer.save_model(tmp_path / "saved")
    assert divid.load(tmp_path / "saved").model.config.writes_timestamps


def test_grpo_samples_with_no_hook_under_checkpointing(workspace, config):
    (model, processor), hooks = tiny.build(), []

    def count_hooks(completions, **columns):
        hooks.append(sum(len(module._forward_hooks) for module in model.model.modules()))
        return list(range(len(completions)))

    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 2, "max_steps": 2}
    rows = Dataset.from_list([{"video": str(workspace / "0.mp4"), "prompt": "When?"}])
    GRPOTrainer(
        model, count_hooks, config(trl.GRPOConfig, **sizes), train_dataset=rows, processing_class=processor
    ).train()
    assert model.is_gradient_checkpointing
    assert hooks == [0, 0]
