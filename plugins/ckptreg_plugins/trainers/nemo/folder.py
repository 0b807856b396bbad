"""Recognising NeMo's folders."""

from ckptreg.toolkit import Location

CONFIG, WEIGHTS, DISTRIBUTED = "model_config.yaml", "model_weights.ckpt", "model_weights"
RANK_FOLDER = r"[mt]p_rank_(?P<tp>\d{2,3})(?:_pp_rank_(?P<pp>\d{3}))?"


def has_context(folder: Location) -> bool:
    has_weights = folder.is_dir() and (folder / "weights").is_dir()
    return has_weights and bool((folder / "context").children(r"model\.yaml|io\.json"))


def is_unpacked(folder: Location) -> bool:
    weights = folder.children(rf"{DISTRIBUTED}(\.ckpt)?|{RANK_FOLDER}")
    return bool(weights) and (folder / CONFIG).is_file()


def is_unfinished(step: Location) -> bool:
    """NeMo keeps a marker beside a checkpoint while it saves or deletes it."""
    return (step.parent / f"{step.name}-unfinished").is_file()


def last_steps(run: Location) -> list[Location]:
    steps = run.children(".*-last")
    return [step for step in steps if has_context(step) and not is_unfinished(step)]
