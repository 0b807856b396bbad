"""Taking one of several joined optimizers by itself."""

from attrs import evolve

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.checkpoint import Checkpoint
from ckptreg.checkpoint.packing import pack_optimizer, saved_optimizers


def with_one_optimizer(checkpoint: Checkpoint, index: int) -> Checkpoint:
    """Keep the optimizer with this index. The others become extra state, as they were saved."""
    assert checkpoint.optimizer
    saved = saved_optimizers(checkpoint.optimizer, checkpoint.envelope)
    path, optimizer, form = saved.pop(index)
    extra = dict(checkpoint.extra)
    for place, other, own_form in saved:
        extra = trees.inserted(extra, place or (), pack_optimizer(other, own_form, True))
    envelope = evolve(form, optimizer_path=path, optimizers=())
    return evolve(checkpoint, optimizer=optimizer, extra=extra, envelope=envelope)
