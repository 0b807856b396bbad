"""Giving a checkpoint the form of a template: a checkpoint that the next job saved itself.

The values are the source's and the form is the template's. Both have been read into the canonical
form, and here they follow one naming convention, so nothing in this package knows a format.
"""

from collections.abc import Collection, Sequence

from attrs import evolve, field, frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.progress import with_progress_like, with_scheduler_regrouped
from ckptreg.tensor import Box, Marked, Shard, Tensor
from ckptreg.transforms.like.extra import with_extra_like
from ckptreg.transforms.like.mismatches import Mismatches
from ckptreg.transforms.like.model import with_dtypes_like, with_names_like
from ckptreg.transforms.like.optimizer import with_optimizer_like


def formed_like(
    source: Checkpoint,
    template: Checkpoint,
    diffs: Mismatches,
    computed: Collection[str],
    records_ties: bool,
) -> Checkpoint:
    """The source in the template's form. Either may lack the buffers that are `computed`."""
    source = with_names_like(source, template, diffs, computed, records_ties)
    source = with_dtypes_like(source, template, diffs)
    groups, source = source.optimizer, with_progress_like(source, template)
    source = with_optimizer_like(source, template, diffs)
    diffs.refuse_mismatches()
    source = with_scheduler_regrouped(source, groups) if groups else source
    source = with_extra_like(source, template, diffs)

    optimizer = source.optimizer
    if optimizer and template.optimizer:
        forms = template.optimizer.state
        state = {
            key: {slot: _placed(v, forms.get(key, {}).get(slot)) for slot, v in slots.items()}
            for key, slots in optimizer.state.items()
        }
        optimizer = evolve(optimizer, state=state)
    return evolve(
        source,
        model={name: _placed(source.model[name], form) for name, form in template.model.items()},
        optimizer=optimizer,
        layout=template.layout,
        envelope=template.envelope,
        roles=template.roles or source.roles,
    ).with_notes(*diffs.notes)


@frozen(repr=False)
class _Placed(Marked):
    """A tensor's values, cut into the shards of another tensor."""

    places: Sequence[tuple[Box, int]] = field(eq=False)

    @property
    def shards(self) -> Sequence[Shard]:
        return [Shard(box, self.base.region(box), rank) for box, rank in self.places]


def _placed(value: Tensor, form: object) -> Tensor:
    if not isinstance(value, Tensor):
        return value
    shards = form.shards if isinstance(form, Tensor) else [Shard(Box.whole(value.shape), value)]
    places = [(shard.box, shard.rank) for shard in shards]
    if places == [(shard.box, shard.rank) for shard in value.shards]:
        return value
    return _Placed(value.dtype, value.shape, value, places)
