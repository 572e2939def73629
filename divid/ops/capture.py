"""Internal: one layout for a captured graph, whatever the sequences."""

from collections.abc import Sequence

from divid.ops.layout import Layout, Segment

__all__ = ["overwrite"]


def overwrite(layout: Layout, segments: Sequence[Segment]) -> None:
    """Put other segments into `layout`'s table, in place. Its bounds stay, and with them every kernel's launch.

    Only the native back ends read the table alone, and the caller sees to it that its tensors have these rows.
    """
    other = Layout(segments)
    if other._bounds[:2] != layout._bounds[:2] or any(
        a > b for a, b in zip(other._bounds, layout._bounds, strict=True)
    ):
        raise ValueError(f"segments with the bounds {other._bounds} do not fit a layout with {layout._bounds}")
    layout._initial, layout._steps[0] = other._initial, 0
    layout._table.copy_(other._table, non_blocking=True)
