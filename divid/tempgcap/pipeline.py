"""The pipeline from end to end."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from divid.data.samples import Sample, write_samples
from divid.recipes.reading import read_recipe
from divid.storage.files import StrPath, to_json, write_rows, write_text
from divid.storage.run_folder import RunFolder
from divid.tempgcap import sub1, sub2, sub3
from divid.tempgcap.candidates import Candidate, FilterLog
from divid.tempgcap.leakage import HeldOut
from divid.tempgcap.models import ModelSpec, specify
from divid.tempgcap.pages import audit_page, report_page
from divid.tempgcap.recipe import SUBSETS, TempGCapRecipe
from divid.tempgcap.report import VERSION, make_report
from divid.tempgcap.runner import Runner
from divid.tempgcap.sources import read_source
from divid.tempgcap.videos import find, inspect

_ROW_FILES = ("samples", "dropped", *SUBSETS)


def build(recipe: StrPath, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Build the data set that a recipe describes, or finish an earlier run of it.

    Args:
        recipe: A YAML file, or "paper" or "small" for one that comes with Divid.
        overrides: Changes to it, each as `section.key=value`.

    Returns:
        The report, which is also `report.json` in the recipe's `output` folder.
    """
    return run(read(recipe, overrides))


def read(recipe: StrPath, overrides: Sequence[str]) -> TempGCapRecipe:
    """The recipe in a file, or the one of that name that comes with Divid."""
    return read_recipe(recipe, TempGCapRecipe, overrides, within="tempgcap")


def run(recipe: TempGCapRecipe) -> dict[str, Any]:
    """`build`, for a recipe that has been read."""
    _check_paths(recipe)
    log = FilterLog()
    held_out = HeldOut(recipe.leakage, [source for subset in recipe.subsets.values() for source in subset.sources])
    found = _gather(recipe, held_out, log)
    models = _specify_models(recipe)  # A wrong name shows now, and not after hours of decoding.
    # Results are stored by their inputs, so a run of any recipe may go on from them, and holding the folder is enough.
    runner = Runner(recipe.cache or recipe.output / "cache", workers=recipe.workers, batch_size=recipe.batch_size)
    with RunFolder(recipe.output).hold(), runner:
        samples, tools = [], (models, runner, log)
        for subset, candidates in found.items():
            sound = inspect(candidates, recipe.check_frames, runner, log)
            if subset == "sub1":
                samples += [each.to_sample() for each in sub1.reannotate(sound, recipe.sub1, *tools)]
            elif subset == "sub2":
                samples += [each.to_sample() for each in sub2.recover(sound, recipe.sub2, *tools)]
            else:
                stitches = sub3.synthesise(sound, recipe.sub3, recipe.seed, *tools)
                samples += sub3.as_samples(stitches, recipe.sub3, recipe.output / "stitched", runner, log)
        report = make_report(recipe, samples, log, held_out)
        pages = {"report.html": report_page(report), "audit.html": audit_page(recipe, samples, runner)}
        _write(recipe.output, samples, log, pages, report)
    for warning in report["warnings"]:
        warnings.warn(warning, stacklevel=3)
    if not samples:
        raise ValueError(f"{recipe.output / 'dropped.jsonl'}: every sample was dropped; this file gives the reasons")
    return report


def _check_paths(recipe: TempGCapRecipe) -> None:
    inputs = {f"leakage.benchmarks.{name}": path for name, path in recipe.leakage.benchmarks.items()}
    inputs |= {f"leakage.id_lists.{index}": path for index, path in enumerate(recipe.leakage.id_lists)}
    for name, subset in recipe.subsets.items():
        for index, source in enumerate(subset.sources):
            key = f"{name}.sources.{index}"
            inputs |= {f"{key}.annotations.{number}": path for number, path in enumerate(source.annotations)}
            inputs[f"{key}.videos"] = source.folder
    outputs = {(recipe.output / f"{name}.jsonl").resolve() for name in _ROW_FILES}
    for key, path in inputs.items():
        if not path.exists():
            raise FileNotFoundError(f"{recipe.where(key)}: {path} does not exist; paths start at the working folder")
        if path.resolve() in outputs:
            raise ValueError(f"{recipe.where(key)}: {path} would be overwritten; choose another output folder")
    if recipe.output.is_file():
        raise NotADirectoryError(f"{recipe.where('output')}: {recipe.output} is a file; output must be a folder")


def _gather(recipe: TempGCapRecipe, held_out: HeldOut, log: FilterLog) -> dict[str, list[Candidate]]:
    """Each subset's candidates that leak nothing, with their files."""
    sources = [(name, source) for name, subset in recipe.subsets.items() for source in subset.sources]
    read = [read_source(name, source, log) for name, source in sources]
    for candidates in read:
        held_out.note_splits(candidates)
    found: dict[str, list[Candidate]] = {name: [] for name in recipe.subsets}
    for (name, source), candidates in zip(sources, read, strict=True):
        kept = held_out.keep_out(candidates, log)
        if name == "sub2":
            restored = (sub2.restore(each, span_is_in_clip=source.format == "tarsier") for each in kept)
            kept = log.sort("no_timestamps", kept, restored)
        found[name] += find(kept, source, log)
    return found


def _specify_models(recipe: TempGCapRecipe) -> dict[str, ModelSpec]:
    recaptions = any(source.recaptions for source in recipe.sub1.sources)
    needed = {
        "captioner": recaptions,
        "judge": recaptions or (recipe.sub1.sources and recipe.sub1.filter_given_captions),
        "text_encoder": recipe.sub3.sources,
        "visual_encoder": recipe.sub2.sources or recipe.sub3.sources,
    }
    models = {}
    for role in filter(needed.get, needed):
        try:
            models[role] = specify(
                role, getattr(recipe.models, role), recipe.devices, recipe.models.dtype, recipe.threads
            )
        except (ValueError, OSError) as error:
            raise ValueError(f"{recipe.where(f'models.{role}')}: the {role.replace('_', ' ')}: {error}") from None
    return models


def _write(
    folder: Path, samples: Sequence[Sample], log: FilterLog, pages: dict[str, str], report: dict[str, Any]
) -> None:
    """`report.json` goes first and comes back last, so the files beside one are all from its run."""
    (folder / "report.json").unlink(missing_ok=True)
    for name in ("samples", *SUBSETS):
        if own := [sample for sample in samples if name in ("samples", sample.meta["subset"])]:
            write_samples(folder / f"{name}.jsonl", own)
        else:
            (folder / f"{name}.jsonl").unlink(missing_ok=True)
    write_rows(folder / "dropped.jsonl", ({"version": VERSION, **row} for row in log.dropped))
    for name, page in pages.items():
        write_text(folder / name, page)
    write_text(folder / "report.json", to_json(report, indent=1, ensure_ascii=False) + "\n")
