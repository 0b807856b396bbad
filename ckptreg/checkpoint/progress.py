"""How far a run has come: its step count and its learning-rate scheduler.

Each job saves these under keys of its own, so they are found by their names and contents.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve, frozen

from ckptreg.checkpoint import trees
from ckptreg.checkpoint.checkpoint import Checkpoint
from ckptreg.checkpoint.optimizer import Optimizer
from ckptreg.tensor import Tensor

STEP, SCHEDULER = "step", "lr_scheduler"
"""The keys of the extra state at which a trainer's reader puts them."""
STATE_FILES = "training state"
"""The key of an envelope's details that lists the side files which only a resumed job reads."""

_STEP_KEYS = (
    STEP,
    "global_step",
    "global_steps",
    "iteration",
    "num_updates",
    "completed_steps",
    "iter_num",
    "iter",
)
SETTINGS = re.compile(r"args|cfg|.*config|hyper_parameters")
"""The keys of a job's settings, in which a `step` or a `scheduler` means something else."""
_DEEPEST = 3
# The entries of torch's schedulers that have one item for each parameter group.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs")


@frozen(kw_only=True)
class RunProgress:
    step: int | None = None
    """The step count of the extra state, or else the optimizer's."""
    step_path: trees.Path | None = None
    scheduler: Mapping[str, Any] | None = None
    """The state dict of one of torch's schedulers, if the extra state has exactly one."""
    scheduler_path: trees.Path | None = None


def find_progress(checkpoint: Checkpoint) -> RunProgress:
    """Find the step count and the scheduler in the extra state, or else in rank 0's."""
    nodes = dict(_entries(_state(checkpoint)))
    steps = [path for path, node in nodes.items() if path[-1] in _STEP_KEYS and is_count(node)]
    step_path = min(steps, key=lambda path: (len(path), _STEP_KEYS.index(path[-1])), default=None)
    schedulers = [path for path, node in nodes.items() if _is_scheduler(node)]
    if (SCHEDULER,) in schedulers:
        schedulers = [(SCHEDULER,)]
    path = schedulers[0] if len(schedulers) == 1 else None
    return RunProgress(
        step=count_of(nodes[step_path]) if step_path else optimizer_step(checkpoint.optimizer),
        step_path=step_path,
        scheduler=nodes[path] if path else None,
        scheduler_path=path,
    )


def _state(checkpoint: Checkpoint) -> dict[Any, Any]:
    return trees.merged(checkpoint.extra, checkpoint.rank_state[0] if checkpoint.rank_state else {})


def _entries(state: Any, above: trees.Path = ()) -> Iterator[tuple[trees.Path, Any]]:
    for key, node in trees.children(state):
        yield (*above, key), node
        if len(above) + 1 == _DEEPEST or SETTINGS.fullmatch(str(key)):
            continue
        if isinstance(node, dict) and not ("param_groups" in node or _is_scheduler(node)):
            yield from _entries(node, (*above, key))
        # The last entry of a history, such as metaseq's `optimizer_history`, is the present.
        elif isinstance(node, list) and node and (len(node) == 1 or key == "optimizer_history"):
            yield from _entries({len(node) - 1: node[-1]}, (*above, key))


def _is_scheduler(node: Any) -> bool:
    return isinstance(node, dict) and "last_epoch" in node


def is_count(node: Any) -> bool:
    if isinstance(node, Tensor):
        return node.numel == 1 and node.dtype.kind == "int" and count_of(node) >= 0
    return type(node) is int and node >= 0


def count_of(node: Any) -> int:
    return int(node.item() if isinstance(node, Tensor) else node)


def optimizer_step(optimizer: Optimizer | None) -> int | None:
    """The most updates that any parameter has had, if the optimizer counts them."""
    steps = map(optimizer.greatest_step, optimizer.param_groups) if optimizer else ()
    return max((step for step in steps if step is not None), default=None)


def with_value(checkpoint: Checkpoint, path: trees.Path, value: Any) -> Checkpoint:
    """Set an entry of the extra state, and of each rank's state that has it."""
    if not any(trees.has(state, path) for state in checkpoint.rank_state):
        return evolve(checkpoint, extra=trees.replaced(checkpoint.extra, path, value))
    ranks = [trees.replaced(state, path, value) for state in checkpoint.rank_state]
    return evolve(checkpoint, rank_state=ranks)


def with_scheduler_regrouped(checkpoint: Checkpoint, old: Optimizer) -> Checkpoint:
    """Make the scheduler's lists follow the optimizer, whose groups were those of `old`."""
    progress, new = find_progress(checkpoint), checkpoint.optimizer
    if not (new and progress.scheduler and progress.scheduler_path):
        return checkpoint
    index = {key: at for at, group in enumerate(old.param_groups) for key in group["params"]}
    same_count = len(old.param_groups) == len(new.param_groups)
    origins = [
        next((index[key] for key in group["params"] if key in index), at if same_count else 0)
        for at, group in enumerate(new.param_groups)
    ]

    def regrouped(node: Any, key: Any = None) -> Any:
        if isinstance(node, dict):
            return trees.like(node, ((k, regrouped(value, k)) for k, value in node.items()))
        if not isinstance(node, list):
            return node
        if key in _PER_GROUP and len(node) == len(old.param_groups) > 0:
            return [node[at] for at in origins]
        return [regrouped(item) for item in node]

    return with_value(checkpoint, progress.scheduler_path, regrouped(progress.scheduler))


def with_progress_like(source: Checkpoint, template: Checkpoint) -> Checkpoint:
    """Move the step and the scheduler to the keys under which the template has its own."""
    ours, theirs = find_progress(source), find_progress(template)
    if ours.step is not None and theirs.step_path and ours.step_path != theirs.step_path:
        form = trees.get(_state(template), theirs.step_path)
        source = _moved(source, ours.step_path, theirs.step_path, _count_like(ours.step, form))
    if ours.scheduler and theirs.scheduler_path and ours.scheduler_path != theirs.scheduler_path:
        source = _moved(source, ours.scheduler_path, theirs.scheduler_path, ours.scheduler)
    return source


def _count_like(count: int, form: Any) -> Any:
    if not isinstance(form, Tensor):
        return count
    return Tensor.from_bytes(count.to_bytes(form.dtype.itemsize, "little"), form.dtype, form.shape)


def _moved(
    checkpoint: Checkpoint, old: trees.Path | None, new: trees.Path, value: Any
) -> Checkpoint:
    def without(state: Any) -> Any:
        return trees.without(state, old) if old and trees.has(state, old) else state

    ranks = [without(state) for state in checkpoint.rank_state]
    return with_value(
        evolve(checkpoint, extra=without(checkpoint.extra), rank_state=ranks), new, value
    )
