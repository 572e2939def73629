"""A benchmark: its questions as samples, and the rules that score them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from divid.data.datasets.catalogue import DATASETS, dataset_file, read_dataset
from divid.data.samples import Sample, read_samples
from divid.data.values import choose
from divid.evaluation.rules import RULES, Rules
from divid.storage.files import StrPath

OWN_FORMAT = "samples"


@dataclass(frozen=True)
class Benchmark:
    """One split of a benchmark. Its samples keep every span as published."""

    name: str
    split: str
    file: Path
    samples: list[Sample] = field(repr=False)

    @property
    def rules(self) -> Rules:
        """How it is scored."""
        return RULES[self.name]

    @property
    def paper(self) -> Mapping[str, Mapping[str, float]]:
        """The Divid paper's own figures, by a label that says so. They were not measured with this code."""
        return self.rules.paper if self.rules.paper_split in (None, self.split) else {}

    def other_splits(self) -> Iterator["Benchmark"]:
        """The other splits whose files lie beside this one's and can be read."""
        for split in DATASETS.get(self.name, {}):
            if split != self.split:
                try:
                    yield load_benchmark(self.name, self.file.parent, split)
                except (ValueError, OSError):  # They only serve to explain another error.
                    continue


def load_benchmark(
    name: StrPath, annotations: StrPath | None = None, split: str | None = None, *, root: StrPath | None = None
) -> Benchmark:
    """Read a benchmark from its published files: `annotations` is their folder, or the split's own file.

    For a file of samples, give its path as `name`, or `"samples"` and the path. Its videos start at `root`, if given.
    """
    name = str(name)
    if name not in RULES and (Path(name).is_file() or Path(name).suffix):
        if annotations is not None:
            raise ValueError(f"{name}: a file of samples holds its own annotations; leave --annotations out")
        name, annotations = OWN_FORMAT, name
    rules = RULES[choose(name, RULES, "benchmark")]
    if annotations is None:
        raise ValueError(f"{name} needs its annotations; give their place with --annotations")
    if name == OWN_FORMAT:
        if split not in (None, rules.split):
            raise ValueError(f"{annotations}: a file of samples has no splits; leave --split out")
        return Benchmark(name, rules.split, Path(annotations), read_samples(annotations, root))
    file, split = dataset_file(name, annotations, split, default=rules.split)
    return Benchmark(name, split, file, list(read_dataset(name, file, split)))


def whole_of(part: Benchmark) -> Benchmark:
    """The default split, from the part's own file or from those beside it. The part itself if it cannot be read."""
    for place in (part.file, part.file.parent):
        with suppress(ValueError, OSError):
            return load_benchmark(part.name, place, part.rules.split)
    return part
