"""Refusing a role whose files are missing, or come from different steps."""

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Note
from ckptreg_plugins.trainers.verl.table import RANK_FILE

_OPTIM, _EXTRA = "the optim_world_size files", "the extra_state_world_size files"


def require_rank_files(role: Location) -> None:
    kinds = {file.name.partition("_world_size")[0] for file in role.children(RANK_FILE)}
    needed = {"model"} if kinds == {"model"} else {"model", "optim", "extra_state"}
    if missing := sorted(needed - kinds):
        advice = f" To read what is there, give {role} with --from dtensor." * ("model" in kinds)
        names = kit.some(f"{kind}_world_size_N_rank_R.pt" for kind in missing)
        raise kit.NotFoundError(f"{role} is an incomplete save of verl: it lacks {names}.{advice}")


def require_listed(role: Location, step: int | None) -> None:
    """The Megatron back end lists what it has saved, and the step."""
    if not (file := role / "ckpt_contents.json").is_file():
        return
    with kit.parsing(file, "verl's list of contents"):
        listed = file.read_json()
        paths = {entry["path"] for entry in listed["contents"].values()}
        saved_at = listed["global_step"]
    present = {f"{a.name}/{b.name}" for a in role.children() for b in a.children() if b.children()}
    if missing := sorted(path for path in paths - present if path.endswith("/dist_ckpt")):
        raise kit.NotFoundError(f"{role} is an incomplete save: it lacks {kit.some(missing)}.")
    if step not in (None, saved_at):
        raise _other_step(role, f"{file.name} is at step {saved_at}, and the folder at {step}")


def mixed_steps(checkpoint: Checkpoint, step: int | None) -> str | None:
    """What shows an FSDP save to be of several steps. The scheduler advances once in a step."""
    scheduler, optimizer = kit.find_progress(checkpoint).scheduler, checkpoint.optimizer
    if not (scheduler and optimizer and type(epoch := scheduler["last_epoch"]) is int):
        return None
    updates = kit.find_progress(Checkpoint(optimizer=optimizer)).step
    rates = [group.get("lr") for group in optimizer.param_groups]
    if step is not None and epoch > step:
        return f"{_EXTRA} are at step {epoch}, and the folder at {step}"
    if updates is not None and updates < epoch:
        return f"{_OPTIM} have {updates} updates, and {_EXTRA} {epoch} steps"
    if not kit.trees.same(scheduler.get("_last_lr", rates), rates):
        return f"{_OPTIM} and {_EXTRA} have different learning rates"
    return None


def step_notes(checkpoint: Checkpoint, role: Location, step: int | None) -> list[Note]:
    """Refuse an FSDP save of several steps, and warn of a scheduler that lags."""
    if evidence := mixed_steps(checkpoint, step):
        raise _other_step(role, evidence)
    epoch = (kit.find_progress(checkpoint).scheduler or {}).get("last_epoch")
    if not checkpoint.optimizer or type(epoch) is not int or step in (None, epoch):
        return []
    message = (
        f"The run is at step {step}, and the scheduler in {_EXTRA} at step {epoch}: the model was "
        "not trained in every step, as under critic_warmup, or they come from an earlier step."
    )
    return [Note("warning", message, about="optimizer")]


def _other_step(role: Location, evidence: str) -> kit.DamagedError:
    return kit.DamagedError(
        f"The parts of {role} come from different steps: {evidence}. "
        "If the run is known to be so, -r check_steps=false reads it."
    )
