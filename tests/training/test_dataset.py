import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import Trainer, TrainingArguments

from divid.data import read_samples, recast, to_messages
from divid.data.datasets.convert import convert
from divid.training import VideoDataset, collate
from divid.training.batches import Batches
from divid.training.items import Mixture, SampleFile, items_of
from tests import tiny
from tests.training import runs


@pytest.fixture(scope="module")
def built():
    return tiny.build()


def gradients(model, *batches):
    model.zero_grad()
    labels = sum((batch["labels"] != -100).sum() for batch in batches)
    for batch in batches:
        model(**batch, num_items_in_batch=labels).loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def test_a_batch_of_every_task_has_the_gradients_of_its_samples_through_the_processor(workspace, built):
    model, processor = built
    dataset = VideoDataset(workspace / "train.jsonl", processor)
    batch = collate(list(dataset))
    assert (len(dataset), len(batch["input_ids"]), len(batch["pixel_values"])) == (6, 8, 6 + 4 + 6 + 1)
    apart = []
    for sample in read_samples(workspace / "train.jsonl"):
        texts = [message["content"] for message in to_messages(sample, processor.prompts)]
        apart.append(tiny.training_batch(processor, tiny.chat(sample.video, *texts)))
    torch.testing.assert_close(gradients(model, batch), gradients(model, *apart), rtol=1e-4, atol=1e-5)


def test_labels_are_the_answers_and_their_ends(workspace, built):
    batch = collate(list(VideoDataset(workspace / "train.jsonl", built[1])))
    labelled = [built[1].tokenizer.decode(row[row != -100]) for row in batch["labels"]]
    assert labelled[0] == "From 1.0 to 3.0 seconds.<|im_end|>"
    assert labelled[2] == "B\nFrom 0.0 to 2.0 seconds.<|im_end|>"
    assert labelled[4] == "Hello<|im_end|>It rains on.<|im_end|>"


def test_windows_and_parts_of_one_file_are_different_videos(workspace, built, tmp_path):
    ask = {"question": "?", "answer": "!"}
    parts = [{"path": "1.mp4"}, {"path": "2.mp4", "end": 2}]
    rows = [{"video": "2.mp4", "end": 3, **ask}, {"video": "2.mp4", "start": 7, **ask}, {"video": parts, **ask}]
    dataset = VideoDataset(read_samples(runs.write_rows(tmp_path / "s.jsonl", rows), workspace), built[1])
    assert [item.frames.times for item in dataset] == [[0, 1, 2], [7, 8], [0, 1, 2, 3, 4, 5]]
    assert collate(list(dataset))["video_layout"][:, 2:].tolist() == [[0, 3], [3, 5], [5, 11]]


def test_items_are_even_and_never_hold_a_sample_twice(workspace, built, tmp_path):
    rows = [{"video": "0.mp4", "query": f"q{n}", "spans": [[0, 1]]} for n in range(9)]
    source = SampleFile(file=str(runs.write_rows(tmp_path / "s.jsonl", rows)), root=str(workspace), repeat=3)
    dataset = VideoDataset(Mixture([source], 8, 0, None), built[1])
    items = [[sample.id for sample in item.samples] for item in dataset]
    assert sorted(len(set(ids)) for ids in items) == [4, 4, 4, 5, 5, 5]
    assert Counter(one for ids in items for one in ids) == {str(n): 3 for n in range(9)}


def test_a_source_is_recast_and_a_fraction_of_it_is_drawn_without_repeats(tmp_path):
    rows = [runs.ROWS[2] | {"id": n} for n in range(10)]
    source = SampleFile(file=str(runs.write_rows(tmp_path / "s.jsonl", rows)), task="grounding", repeat=1.3)
    samples = [sample for item in Mixture([source], 8, 0, None) for sample in item]
    assert {(sample.task, sample.query) for sample in samples} == {("grounding", "Who?")}
    assert sorted(Counter(sample.id for sample in samples).values()) == [1] * 7 + [2] * 3


def test_a_sample_at_the_limit_is_whole_and_one_past_it_is_an_error(workspace, built):
    samples = read_samples(workspace / "train.jsonl")[:1]
    length = len(VideoDataset(samples, built[1])[0].sequences[0].ids)
    assert collate([VideoDataset(samples, built[1], max_length=length)[0]])["input_ids"].shape == (1, length)
    with pytest.raises(ValueError, match=f"train.jsonl:1: {length} tokens are over the limit of {length - 1}"):
        VideoDataset(samples, built[1], max_length=length - 1)[0]


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_every_step_holds_the_same_items_for_any_number_of_processes(processes):
    def steps(processes, size):
        passes = 6 // (processes * size)
        ranks = [
            list(Batches(items=10, size=size, passes=5 * passes, seed=1, rank=rank, processes=processes))
            for rank in range(processes)
        ]
        starts = range(0, 5 * passes, passes)
        return [sorted(i for rank in ranks for batch in rank[at : at + passes] for i in batch) for at in starts]

    assert steps(processes, 1) == steps(processes, 6 // processes) == steps(1, 6)
    assert Counter(item for step in steps(processes, 1) for item in step) == dict.fromkeys(range(10), 3)


def first_releases_items(sources, size, seed):
    """Runs that it began resume only on the very same items."""
    seen, videos, shuffler, items = Counter(), {}, random.Random(seed), []
    for file, _, task, repeat in sources:
        own = [recast(sample, task or sample.task) for sample in read_samples(file)]
        for sample in own * int(repeat) + random.Random(seed).sample(own, round(repeat % 1 * len(own))):
            seen[same := (sample.file, sample.id, sample.task)] += 1
            videos.setdefault((sample.video_key, seen[same]) if sample.video else object(), []).append(sample)
    for together in videos.values():
        if (count := -(-len(together) // size)) > 1:
            shuffler.shuffle(together)
        items += [together[first::count] for first in range(count)]
    return items


@pytest.mark.parametrize(("size", "seed"), [(1, 0), (3, 1), (8, 2)])
def test_items_and_their_order_are_those_of_the_first_release(tmp_path, size, seed):
    pick = random.Random(seed).choice
    rows = [runs.ROWS[2] | {"id": n, "video": f"{pick('abcd')}.mp4", "end": pick([None, None, 5])} for n in range(40)]
    first = str(runs.write_rows(tmp_path / "a.jsonl", rows))
    second = str(runs.write_rows(tmp_path / "b.jsonl", [*runs.ROWS, *rows[:5]]))
    sources = [SampleFile(first, repeat=2.3), SampleFile(second, repeat=2), SampleFile(first, task="grounding")]
    sources.append(SampleFile(first, repeat=0.5))
    mixture, expected = Mixture(sources, size, seed, None), first_releases_items(sources, size, seed)
    assert list(mixture) == list(pickle.loads(pickle.dumps(mixture))) == expected
    assert len(pickle.dumps(mixture)) < 2000
    assert sum(mixture.task_counts(), Counter()) == Counter(sample.task for item in expected for sample in item)
    assert items_of(read_samples(second), size, seed, None) == first_releases_items([SampleFile(second)], size, seed)
    epoch = [index for [index] in Batches(items=300, size=1, passes=300, seed=seed)]
    assert epoch == np.random.default_rng([seed, 0]).permutation(300).tolist()


def test_each_rank_looks_for_its_own_share_of_the_videos(workspace, tmp_path):
    rows = [runs.ROWS[0] | {"id": n, "video": name} for n, name in enumerate(["a", "0.mp4", "b", ["0.mp4", "c"]])]
    mixture = Mixture([SampleFile(runs.write_rows(tmp_path / "s.jsonl", rows), workspace)], 8, 0, None)
    lines = [[problem.split(":")[1] for problem in mixture.missing(rank, 2)] for rank in range(2)]
    assert lines == [["1"], ["3", "4"]]


@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": 0}, {"train": "false"}])
def test_an_answer_that_is_marked_not_to_be_learnt_is_read_and_has_no_label(built, tmp_path, mark):
    turns = tiny.chat(None, "One?", "Wrong", "Two?", "Right", "Three?", "Wrong again")
    rows = [{"messages": [turn | mark if "Wrong" in turn["content"] else turn for turn in turns]}]
    convert("llava_video", runs.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "s.jsonl")
    batch, decode = collate(list(VideoDataset(tmp_path / "s.jsonl", built[1]))), built[1].tokenizer.decode
    assert decode(batch["labels"][batch["labels"] != -100]) == "Right<|im_end|>"
    assert "Wrong<|im_end|>" in decode(batch["input_ids"][0])


def test_a_stock_trainer_evaluates_every_sample(workspace, built, tmp_path):
    dataset = VideoDataset(workspace / "train.jsonl", built[1])
    arguments = TrainingArguments(tmp_path, use_cpu=True, per_device_eval_batch_size=7, disable_tqdm=True)
    output = Trainer(built[0], arguments, data_collator=collate).predict(dataset)
    assert len(output.predictions) == len(output.label_ids) == len(runs.ROWS) > len(dataset)
