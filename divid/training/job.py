"""A recipe made ready to run."""

import os
from collections.abc import Sequence
from functools import partial

import torch

from divid.extras import require
from divid.hub.identity import weights_id
from divid.model.backbones.language import length_limit
from divid.model.migration import CONVERSION
from divid.recipes.reading import read_recipe
from divid.storage.disk_cache import DiskCache, cache_home, digest
from divid.storage.files import StrPath
from divid.storage.versions import check_version, located
from divid.training.bad_samples import BadSamples
from divid.training.checkpoints import TrainingFolder
from divid.training.dataset import RecipeDataset
from divid.training.features import FeatureCache
from divid.training.items import Mixture, SampleFile
from divid.training.model import choose_weights, load_model
from divid.training.recipe import DividRecipe, Source
from divid.training.rewards import find_rewards
from divid.training.settings import import_quietly, read_deepspeed
from divid.training.validation import SPAN_TASKS


class Job:
    """The recipe, then its samples, then its model: the quick checks come first. It writes only to the cache."""

    def __init__(self, path: StrPath, overrides: Sequence[str] = ()) -> None:
        self.recipe = recipe = read_recipe(path, DividRecipe, overrides)
        data = recipe.data
        with located(recipe.where("train.global_batch")):
            recipe.train.accumulation()
        if recipe.train.deepspeed is not None:
            read_deepspeed(recipe.train.deepspeed)
        if recipe.grpo is not None:
            _check_for_grpo(recipe)
        self.bad = BadSamples(data)
        self.mixture = self._mix(data.train)
        held_out = None if data.validation is None else self._mix([data.validation])
        rank, processes = (int(os.environ.get(*variable)) for variable in (("RANK", 0), ("WORLD_SIZE", 1)))
        for mixture in filter(None, (self.mixture, held_out)):  # Find a wrong path now, and not hours into the run.
            self.bad.note(mixture.missing(rank, processes))
        if processes == 1:  # Several have looked for a share each, and must stop together.
            self.bad.check()

        import_quietly(on_cpu=recipe.train.on_cpu)
        run = TrainingFolder(recipe.output)  # A run keeps the conversion that it began with. Version 1 left no record.
        self.conversion = run.record().get("conversion", 1) if run.has_results() else CONVERSION
        with located(recipe.output):
            check_version(self.conversion, CONVERSION, "conversion")
        if run.has_results() and ("grpo.rewards" in run.record().get("identity", ())) != (recipe.grpo is not None):
            method = "with" if recipe.grpo is None else "without"
            raise ValueError(f"{run.path}: this folder was made {method} a grpo section; choose another output")
        tasks = {task for counts in self.mixture.task_counts() for task in counts}
        self.rewards = {} if recipe.grpo is None else find_rewards(recipe, tasks)
        self.model, self.processor = load_model(recipe, self.conversion)
        unsettled = recipe.model.writes_timestamps is None and not self.model.config.writes_timestamps
        self.may_learn_spans = unsettled and bool(tasks & set(SPAN_TASKS))
        if self.may_learn_spans and self.conversion >= 3 and not self.processor.reader.tells_seconds:
            del self.model
            self.model, self.processor = load_model(recipe, self.conversion, writes_timestamps=True)
        cache = None
        if data.cache and not recipe.tune.tower:
            folder = cache_home() / "features" if data.cache is True else data.cache
            limit = None if data.cache_gb is None else int(data.cache_gb * 1e9)
            cache = FeatureCache(DiskCache(folder, limit), self.model.tower, on_cpu=recipe.train.on_cpu)
        self.inputs = {f"the hash of {table.path}": table.content for table in self.mixture.tables}
        # Checkpoints hold neither a LoRA's base nor the reference. In bfloat16, the hash is the same at any precision.
        if recipe.tune.lora or (recipe.grpo is not None and recipe.grpo.beta):
            self.inputs["the hash of the base model's weights"] = digest(weights_id(self.model, torch.bfloat16))
        self.tuned = choose_weights(self.model, recipe)  # the model, or PEFT's wrapper around it

        longest = data.max_length + data.grow_max_length * self._baseline_tokens()
        limit = length_limit(self.model.config.text_config)[0]
        if recipe.grpo is not None and (limit := limit - recipe.grpo.max_new_tokens) < 1:
            raise ValueError(f"{recipe.where('grpo.max_new_tokens')}: so many new tokens leave no room for a prompt")
        self.max_length = min(longest, limit)
        dataset = partial(RecipeDataset, processor=self.processor, cache=cache, max_length=self.max_length)
        self.dataset = dataset(self.mixture)
        self.held_out = None if held_out is None else dataset(held_out)

    def _mix(self, sources: Sequence[Source]) -> Mixture:
        files = [SampleFile(**source.model_dump()) for source in sources]
        return Mixture(files, self.recipe.data.samples_per_video, self.recipe.train.seed, self.bad.on_error)

    def _baseline_tokens(self) -> int:
        """How many more tokens this method gives a whole video than Divid's temporal branch has."""
        counts, config = self.processor.frame_tokens, self.model.config
        return (
            config.num_frames * (counts.per_frame - config.temporal_grid**2)
            + counts.slow_frames * counts.per_slow_frame
        )


def _check_for_grpo(recipe: DividRecipe) -> None:
    require("trl", extra="trl", purpose="A recipe with a grpo section")
    if recipe.data.samples_per_video != 1:
        where = recipe.where("data.samples_per_video")
        raise ValueError(f"{where}: with grpo an item is one sample and its completions; set samples_per_video to 1")
    if recipe.tune.lora and recipe.tune.lora_dropout:
        where = recipe.where("tune.lora_dropout")
        raise ValueError(f"{where}: with grpo the loss must see the model that sampled; set lora_dropout to 0")
