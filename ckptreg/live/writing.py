"""`ckptreg.write`: from one process, or from every rank if the state is spread over them."""

from collections.abc import Iterable, Mapping
from typing import Any

from ckptreg.checkpoint import Transform
from ckptreg.live.arguments import convert_arguments, has_rank_shards
from ckptreg.pipeline.convert import convert
from ckptreg.pipeline.report import Report
from ckptreg.pipeline.request import LayoutLike
from ckptreg.reading.opening import Readable
from ckptreg.reading.rules import RulesLike
from ckptreg.storage.location import PathLike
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
    options |= {"layout": layout, "rules": rules, "transforms": transforms, "like": like}
    arguments = convert_arguments(fmt, {**options, "dry_run": dry_run})
    if group is None and not isinstance(checkpoint, Mapping) and not has_rank_shards(checkpoint):
        return convert(checkpoint, dst, **arguments)
    from ckptreg.live.saving import own_state, write_from_ranks

    own, group = own_state(checkpoint, group)
    return write_from_ranks(own, dst, group, arguments)
