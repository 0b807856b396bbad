"""The rules that a source's own placements give, and how far they hold for another layout."""

from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve

from ckptreg.layout.grid import DATA_AXES
from ckptreg.layout.layout import Layout
from ckptreg.layout.rules import Rule, Split, layer_lists
from ckptreg.tensor import Derived, Tensor


def with_shapes_resolved(
    layout: Layout, model: Mapping[str, Tensor], given: Sequence[Rule]
) -> Layout:
    """Turn a reference's shapes into the splits that joining the parts found for them."""
    names = [rule.match for rule in given if rule.shape is not None and rule.match in model]
    if not names or len(layout.model_axes) != 1:
        return layout
    found = [
        Rule(name, {layout.model_axes[0]: _split_of(model[name])}, exact=True) for name in names
    ]
    return evolve(layout, rules=(*(rule for rule in layout.rules if rule.shape is None), *found))


def _split_of(tensor: Tensor) -> Split | None:
    while isinstance(tensor, Derived) and tensor.base.shape == tensor.shape:
        tensor = tensor.base
    sizes = tensor.shards[0].box.sizes if tensor.shards else tensor.shape
    return next((Split(dim) for dim, size in enumerate(sizes) if size != tensor.shape[dim]), None)


def carried_rules(source: Layout, target: Layout, same_format: bool) -> Iterator[Rule]:
    """The source's rules, without the parts that do not hold for `target`.

    A sub-mesh says nothing of axes that the source lacked. How data axes cut depends on the
    format: FSDP2 may cut any dim, and FSDP1 reads only cuts of dim 0.
    """
    open_axes = [
        axis
        for axis in target.axes
        if axis not in source.axes or (axis in DATA_AXES and not same_format)
    ]
    stale = {*_resized_stages(source, target), *(() if same_format else DATA_AXES)}
    for rule in source.rules:
        placements = {axis: each for axis, each in rule.placements.items() if axis not in stale}
        mesh = rule.mesh and tuple(dict.fromkeys([*rule.mesh, *open_axes]))
        yield evolve(rule, placements=placements, mesh=mesh)


def _resized_stages(source: Layout, target: Layout) -> list[str]:
    """The axes whose rules name coordinates, and which have another size in `target`.

    Where the files do not record an axis, its size is the one that the coordinates show.
    """
    sizes: dict[str, int] = {}
    for rule in source.rules:
        for axis, placement in rule.only_on.items():
            if placement.of is None:
                sizes[axis] = max(sizes.get(axis, 1), max(placement.indices) + 1)
        sizes |= {axis: len(layers.stages) for axis, layers in layer_lists(rule).items()}
    return [a for a, size in sizes.items() if source.axes.get(a, size) != target.size(a)]
