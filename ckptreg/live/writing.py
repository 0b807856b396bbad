"""`ckptreg.write`: from one process, or from every rank if the state is spread over them."""

from collections.abc import Iterable, Mapping
from typing import Any

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.pipeline.convert import RunOptions, convert
from ckptreg.pipeline.report import Report
from ckptreg.pipeline.request import LayoutLike
from ckptreg.reading.opening import Readable
from ckptreg.reading.rules import RulesLike
from ckptreg.storage.location import PathLike
from ckptreg.tensor import innermost
from ckptreg.tensor.leaves import RankShards
from ckptreg.wording import as_function


@as_function("write")
def write(
    checkpoint: Readable | Mapping[Any, Any],
    dst: PathLike,
    fmt: str | None = None,
    *,
    layout: LayoutLike | None = None,
    rules: RulesLike = (),
    transforms: Iterable[Transform] = (),
    like: Readable | None = None,
    dry_run: bool = False,
    group: Any = None,
    **options: Any,
) -> Report:
    """Write a checkpoint. `options` are the writer's, and those of `convert` for how it runs.

    A dict is a state dict, whose values may also be a running model, optimizer and scheduler.
    If any tensor is distributed, or a `group` is given, every rank of that group (by default the
    world) must make the same call. Otherwise no other rank is involved.
    """
    if isinstance(checkpoint, Mapping):
        from ckptreg.live.saving import checkpoint_for_write

        checkpoint = checkpoint_for_write(checkpoint, group)
    run = {key: options.pop(key) for key in RunOptions.__annotations__ if key in options}
    run |= {"dst_fmt": fmt, "dst_options": options, "layout": layout, "rules": rules}
    run |= {"transforms": transforms, "like": like, "dry_run": dry_run}
    if group is None and not _is_distributed(checkpoint):
        return convert(checkpoint, dst, **run)
    from ckptreg.live.saving import write_together

    return write_together(checkpoint, dst, group, run)


def _is_distributed(checkpoint: Readable) -> bool:
    tensors = checkpoint.tensors() if isinstance(checkpoint, Checkpoint) else ()
    return any(isinstance(innermost(tensor), RankShards) for _, tensor in tensors)
