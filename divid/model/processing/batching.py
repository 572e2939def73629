"""What a pipeline asks of a processor before it stacks several inputs into a batch."""

from typing import Any


class NoFeatures:
    """Stands where a feature extractor would. With none, transformers' collator fails on `pixel_values`."""

    padding_value = 0

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """A pipeline that is saved saves each of its parts."""
