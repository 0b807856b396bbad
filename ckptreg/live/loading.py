"""Loading a checkpoint into a running model, optimizer and scheduler.

Each rank reads its own shards straight from the files. The ranks exchange nothing but errors: once
before anything is changed, and once at the end.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptreg.checkpoint import Flat
from ckptreg.checkpoint.torch_trees import real_tree
from ckptreg.engine.settings import Settings, take_settings
from ckptreg.errors import some
from ckptreg.live import job
from ckptreg.live.load_plan import LoadPlan, fills_of, lossy_casts, run_fills
from ckptreg.live.model import LiveModel
from ckptreg.live.optimizer import LiveOptimizer
from ckptreg.live.optimizer_loading import for_one_optimizer, plan_optimizers
from ckptreg.live.scheduler import plan_scheduler
from ckptreg.tensor import Tensor
from ckptreg.tensor.local_shards import LocalShards
from ckptreg.verify.entries import warnings_of
from ckptreg.verify.scans import Compare, differences

# The extra state may hold a second model, such as an EMA, which no rank should read unasked.
_LARGEST_EXTRA = 1 << 20


def load_into(
    path: job.Loadable,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | Mapping[Any, Optimizer] | None = None,
    scheduler: Any = None,
    *,
    strict: bool = True,
    group: Any = None,
    no_dist: bool = False,
    **options: Any,
) -> dict[Any, Any]:
    """Load a checkpoint of any format in place, and return its extra state.

    Every rank of `group`, by default the world, must call this, unless `no_dist` is set.
    `options` are the reader's, with `fmt`, `max_memory` and `jobs`.
    """
    ranks, plan = job.ranks_of(group, no_dist), LoadPlan()
    with ranks.session():
        settings, live = take_settings(options), LiveModel(model)
        checkpoint = job.open_on_ranks(path, options, ranks, settings, live.shapes)
        plan.warnings += warnings_of(checkpoint)
        saved = {**checkpoint.model, **checkpoint.module_state}
        if isinstance(optimizer, Mapping | Sequence):
            several = optimizer.values() if isinstance(optimizer, Mapping) else optimizer
            saved |= plan_optimizers(list(several), live, checkpoint, plan)
        elif optimizer is not None:
            checkpoint = for_one_optimizer(checkpoint, LiveOptimizer(optimizer, live))
            saved |= plan_optimizers([optimizer], live, checkpoint, plan)
        _plan_model(live, saved, plan, settings)
        extra = job.extra_of_rank(checkpoint, ranks, plan.warnings)
        if scheduler is not None:
            plan_scheduler(scheduler, extra, plan)
        plan.validate(checkpoint, strict)
        extra = dict(real_tree(extra, _LARGEST_EXTRA))
    with ranks.session():
        run_fills(plan.fills, settings)
    # Hooks may run collectives, which a failed rank would not join, so they get their own session.
    with ranks.session():
        for finish in plan.finishers:
            finish()
    if casts := lossy_casts(plan.fills):
        plan.warnings.append(f"Values were rounded, from {some(sorted(casts))}.")
    job.warn(plan.warnings)
    return extra


def _plan_model(live: LiveModel, saved: dict[str, Any], plan: LoadPlan, settings: Settings) -> None:
    unexpected = [name for name in saved if name not in live.entries]
    plan.unexpected[:0] = unexpected
    if any(isinstance(saved[name], Tensor) and Flat.find(saved[name]) for name in unexpected):
        plan.faults.append("The flat parameters in it have no names. Give them with schema=.")
    objects, missing = {}, []
    copies: list[tuple[str, Compare]] = []
    for names in live.tied_names():
        present, shards = [name for name in names if name in saved], live.entries[names[0]]
        if not present:
            missing += names
        elif not isinstance(shards, LocalShards):
            objects[present[0]] = real_tree(saved[present[0]])
        elif all([plan.check_shape(name, saved[name], shards.shape) for name in present]):  # noqa: C419
            first, *others = (saved[name] for name in present)
            plan.fills += (own := fills_of(first, shards))
            for other in (other.cast(first.dtype) for other in others if other != first):
                pairs = zip(own, fills_of(other, shards), strict=True)
                copies += [(" and ".join(present), Compare(a.tensor, b.tensor)) for a, b in pairs]
    plan.missing[:0] = missing
    plan.faults += [
        f"{names} are tied in the model, and differ in the checkpoint."
        for names in differences(copies, settings)
    ]
    if any(fill.target.is_meta for fill in plan.fills):
        plan.faults.append("The model is on the meta device. Call its to_empty first.")
    plan.finishers.insert(0, partial(live.finish_loading, objects))
