"""Making a checkpoint into one that DeepSpeed could have saved. Both writers start here."""

import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import attrs
from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Optimizer, Tensor
from ckptreg_plugins.deepspeed import folder, model_files, optimizers
from ckptreg_plugins.deepspeed.model_files import Saved

_USUAL_PARAMETER = re.compile(r"(.*[._])?(weight|bias)(_[a-z]+_l\d+.*)?")
_USUAL_BUFFER = re.compile(r"(.*[._])?(running_mean|running_var|inv_freq|mask|freqs_cis)")


def _globs(given: Any) -> tuple[str, ...]:
    return tuple(filter(None, given.split(",") if isinstance(given, str) else map(str, given)))


@frozen(kw_only=True)
class WriteOptions:
    tag: str | None = kit.option(
        None, "The save's folder. By default the source's, or global_step and the step."
    )
    unused: tuple[str, ...] = kit.option(
        (), "Globs of parameters that have no state yet but are not frozen. Theirs is zero.", _globs
    )
    buffers: tuple[str, ...] | None = kit.option(
        None, "Globs of the buffers. By default, as in the source, or else told by name.", _globs
    )
    wrappers: Literal["keep", "strip"] | None = kit.option(
        None, "Name segments such as _orig_mod. By default they are kept only from DeepSpeed."
    )


def fit(checkpoint: Checkpoint, options: WriteOptions) -> Checkpoint:
    """Give each group one set of slots and one step, masters included, and the run its counters."""
    if taken := sorted(model_files.STRUCTURE & checkpoint.extra.keys()):
        raise kit.UnsupportedError(
            f"The extra state has {kit.some(taken)}, where DeepSpeed keeps its own. "
            "Use --drop extra."
        )
    if not checkpoint.model:
        raise kit.UnsupportedError("There are no weights, and DeepSpeed saves nothing without.")
    checkpoint = _with_buffers_known(checkpoint, options)
    checkpoint = kit.with_masters(_with_unused(checkpoint, options.unused))
    notes, steps = list(checkpoint.notes), [0]
    if optimizer := checkpoint.optimizer:
        if taken := sorted(optimizers.STRUCTURE & optimizer.extra.keys()):
            raise kit.UnsupportedError(f"The optimizer has {kit.some(taken)}, as ZeRO's own has.")
        state = dict(optimizer.state)
        for group in optimizer.param_groups:
            shared = _shared_scalars(optimizer, group, notes)
            steps += [kit.step_count(shared["step"])] if "step" in shared else []
            state |= {name: slots | shared for name, slots in _alike(optimizer, group).items()}
        groups = [
            {k: v for k, v in group.items() if k != "step" or not optimizers.is_fused(group)}
            for group in optimizer.param_groups
        ]
        optimizer = evolve(optimizer, state=state, param_groups=groups)
    extra = {"global_steps": max(steps), "skipped_steps": 0, **checkpoint.extra}
    return evolve(checkpoint, optimizer=optimizer, extra=extra, notes=notes)


def _matching(names: Collection[str], globs: Collection[str], option: str) -> set[str]:
    found = {
        glob: [n for n in names if n == glob or fnmatch.fnmatchcase(n, glob)] for glob in globs
    }
    if idle := [glob for glob, matches in found.items() if not matches]:
        raise kit.OptionError(f"-w {option} has {kit.some(idle)}, which matches no candidate.")
    return {name for matches in found.values() for name in matches}


def _with_unused(checkpoint: Checkpoint, globs: Collection[str]) -> Checkpoint:
    """Start the state of parameters that have had no gradient yet, as the optimizer would."""
    optimizer = checkpoint.optimizer or Optimizer()
    stateless = [str(key) for key in optimizer.keys if not optimizer.state.get(key)]
    if not (unused := _matching(stateless, globs, "unused")):
        return checkpoint
    state, model = dict(optimizer.state), checkpoint.model
    for group in optimizer.param_groups:
        peer = next((name for name in group["params"] if name in model and state.get(name)), "")
        for name in unused.intersection(group["params"], model):
            slots = {
                slot: Tensor.zeros(value.dtype, model[name].shape)
                if slot != "step" and isinstance(value, Tensor) and value.shape == model[peer].shape
                else value
                for slot, value in state.get(peer, {}).items()
            }
            state[name] = {**slots, "master": kit.master_of(model[name], name)}
    return evolve(checkpoint, optimizer=evolve(optimizer, state=state))


def _with_buffers_known(checkpoint: Checkpoint, options: WriteOptions) -> Checkpoint:
    """A state dict does not tell buffers from frozen parameters, and stage 3 saves them apart."""
    model, saved = checkpoint.model, Saved.of(checkpoint)
    grouped = set(checkpoint.optimizer.keys) if checkpoint.optimizer else set()
    loose = [name for name in model if name not in grouped and name not in checkpoint.aliases]
    guessed = options.buffers is None and not (saved and saved.buffers <= model.keys())
    if options.buffers is not None:
        buffers = _matching(loose, options.buffers, "buffers")
    elif saved and not guessed:
        buffers = set(saved.buffers)
    else:
        buffers = {
            name
            for name in loose
            if model[name].dtype.kind != "float"
            or (not _USUAL_PARAMETER.fullmatch(name) if grouped else _USUAL_BUFFER.fullmatch(name))
        }
    return _Buffers(frozenset(buffers), guessed).noted_in(checkpoint)


@frozen
class _Buffers:
    """What `fit` tells `plan`: once the frozen have left their groups, it is harder to see."""

    names: frozenset[str]
    guessed: bool

    def noted_in(self, checkpoint: Checkpoint) -> Checkpoint:
        details = {**checkpoint.envelope.details, "deepspeed buffers": self}
        return evolve(checkpoint, envelope=evolve(checkpoint.envelope, details=details))

    @staticmethod
    def of(checkpoint: Checkpoint) -> "_Buffers":
        buffers: _Buffers = checkpoint.envelope.details["deepspeed buffers"]
        return buffers


def _shared_scalars(
    optimizer: Optimizer, group: Mapping[str, Any], notes: list[Note]
) -> dict[str, Any]:
    """The slots that DeepSpeed keeps once for a whole group."""
    names = group["params"]
    step, lost = kit.shared_step(optimizer, names)
    notes += lost
    if step is None and optimizers.is_fused(group):
        step = group.get("step")
    shared = {}
    if step is not None:
        fused = optimizers.is_fused(group)
        shared["step"] = kit.step_tensor(kit.step_count(step)) if fused else step
    for slot in dict.fromkeys(slot for name in names for slot in optimizer.state[name]):
        if slot == "step" or optimizers.is_shaped(optimizer, group, slot):
            continue
        if lacking := [name for name in names if slot not in optimizer.state[name]]:
            raise _unfit(slot, f"{kit.some(lacking)} have none, unlike the rest of their group")
        values = {name: optimizer.state[name][slot] for name in names}
        for name, value in values.items():
            if any(tensor.ndim for _, tensor in kit.trees.tensors(value)):
                raise _unfit(slot, f"in the group of {name} it has not each parameter's shape")
            if not kit.trees.same(value, values[names[0]]):
                raise _unfit(slot, f"{name} and {names[0]} are in one group and differ in it")
    return shared


def _unfit(slot: str, reason: str) -> kit.UnsupportedError:
    return kit.UnsupportedError(
        f"DeepSpeed keeps one flat state for each group, and so cannot hold {slot!r}: {reason}. "
        "Use --drop optimizer."
    )


def _alike(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The members' slots, widened to fp32 where they differ in dtype and so cannot be joined."""
    state = {name: dict(optimizer.state[name]) for name in group["params"]}
    for slot in optimizer.state[group["params"][0]]:
        if optimizers.is_shaped(optimizer, group, slot) and (
            len({slots[slot].dtype for slots in state.values()}) > 1
        ):
            for name, slots in state.items():
                slots[slot] = kit.master_of(slots[slot], f"The {slot} of {name}")
    return state


@frozen
class Roles:
    """What DeepSpeed takes each tensor of a fitted checkpoint for."""

    groups: list[list[str]]
    """The trained parameters. With no optimizer, all that could be trained are one group."""
    frozen: list[str]
    buffers: list[str]
    guessed: bool

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Roles":
        buffers, guessed = attrs.astuple(_Buffers.of(checkpoint), recurse=False)
        model = {k: v for k, v in checkpoint.model.items() if k not in checkpoint.aliases}
        if checkpoint.optimizer:
            groups = [list(group["params"]) for group in checkpoint.optimizer.param_groups]
        else:
            fits = [
                k for k, v in model.items() if v.dtype.kind == "float" and v.dtype.itemsize <= 4
            ]
            trainable = [name for name in fits if name not in buffers and model[name].numel]
            groups = [trainable] if trainable else []
        others = model.keys() - {name for group in groups for name in group}
        frozen = [name for name in model if name in others and name not in buffers]
        return Roles(groups, frozen, [n for n in model if n in others and n in buffers], guessed)


def under_saved_names(checkpoint: Checkpoint, options: WriteOptions) -> Checkpoint:
    """With the wrapper segments that the resuming job's names have."""
    if not (options.wrappers == "keep" if options.wrappers else Saved.of(checkpoint)):
        return checkpoint
    names = checkpoint.envelope.model_names

    def saved(name: str) -> str:
        return names.get(name, name)

    buffers = _Buffers.of(checkpoint)
    return evolve(
        evolve(buffers, names=frozenset(map(saved, buffers.names))).noted_in(checkpoint),
        model={saved(name): tensor for name, tensor in checkpoint.model.items()},
        module_state={saved(name): value for name, value in checkpoint.module_state.items()},
        aliases={saved(alias): saved(name) for alias, name in checkpoint.aliases.items()},
        optimizer=checkpoint.optimizer and checkpoint.optimizer.rekeyed(saved),
    )


def tag_of(checkpoint: Checkpoint, target: kit.Target, suffix: str = "") -> str:
    saved = Saved.of(checkpoint)
    steps = checkpoint.extra["global_steps"]
    usual = f"global_step{steps if isinstance(steps, int) else 0}{suffix}"
    tag: str = target.options.tag or (saved.tag if saved and target.same_format else usual)
    if tag != tag.strip() or not re.fullmatch(r"(?!\.+$|latest(_universal)?$)[^/\0]+", tag):
        raise kit.OptionError(f"The tag must be a folder's name, which {tag!r} cannot be.")
    return tag


def tracker(kind: folder.Kind, tag: str) -> kit.PlannedFile:
    return kit.PlannedFile(kind.tracker, [tag.encode()])


def master_checks(checkpoint: Checkpoint) -> list[kit.Comparison]:
    """For a loader that makes the weights anew from the masters."""
    state = checkpoint.optimizer.state if checkpoint.optimizer else {}
    problem = "Some weights are not their masters rounded, and DeepSpeed will load the masters"
    pairs = ((checkpoint.model[str(name)], slots["master"]) for name, slots in state.items())
    return [
        kit.Comparison(weight, master.cast(weight.dtype), problem)
        for weight, master in pairs
        if weight != master.cast(weight.dtype) and master != weight.cast("float32")
    ]
