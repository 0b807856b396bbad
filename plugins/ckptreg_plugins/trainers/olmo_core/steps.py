"""Checking that the parts of an OLMo-core step belong together.

The optimizer's count of updates need not be the trainer's step. It is one ahead if the job saved
before its first step, since torch then makes an update to create the state. It lags where steps
were skipped, and it is far ahead in a stage that took over an earlier run's optimizer.
"""

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Note

_RANK_FILES = r"rank(?P<rank>\d+)\.pt"
_ESCAPE = "-r check_steps=false reads the folder as it is."
_NEVER_SKIPPED = 64  # SkipStepAdamW first gathers statistics for this many steps


def is_too_early_to_differ(checkpoint: Checkpoint) -> bool:
    """Whether the two counts differ, in a run so young that it cannot have skipped a step."""
    step = kit.find_progress(checkpoint).step or 0
    updates = kit.find_progress(Checkpoint(optimizer=checkpoint.optimizer)).step or 0
    return (
        0 < step <= _NEVER_SKIPPED
        and 0 < updates <= _NEVER_SKIPPED
        and updates - step not in (0, 1)
    )


def step_notes(checkpoint: Checkpoint, folder: Location) -> list[Note]:
    """Refuse parts of different steps, and note a difference that a run may really have."""
    _require_all_ranks(folder / "train")
    step = kit.find_progress(checkpoint).step
    updates = kit.find_progress(Checkpoint(optimizer=checkpoint.optimizer)).step
    if not (step and updates) or updates in (step, step + 1):
        return []
    counts = f"train/rank0.pt is at step {step}, and the optimizer in model_and_optim at {updates}"
    is_named_otherwise = folder.name != f"step{step}" and folder.name in (
        f"step{updates}",
        f"step{updates - 1}",
    )
    if is_named_otherwise or is_too_early_to_differ(checkpoint):
        raise kit.DamagedError(
            f"The parts of {folder} come from different steps: {counts}. {_ESCAPE}"
        )
    if updates < step:
        return [Note("info", f"{counts}, as it is after skipped steps.", about="optimizer")]
    return [
        Note("warning", f"{counts}: it is an earlier run's, or a later step's.", about="optimizer")
    ]


def _require_all_ranks(train: Location) -> None:
    grid = kit.only_one(kit.RankGrid.find(train, _RANK_FILES), train, "set of rank files")
    with kit.parsing(train, "OLMo-core's trainer state"):
        states = train.map(lambda file: kit.load_torch_save(file.open()), list(grid))
        marks = [{key: state.get(key) for key in ("global_step", "world_size")} for state in states]
    grid.require_same_run(marks)
    grid.complete({"rank": marks[0]["world_size"] or None}, _ESCAPE)
