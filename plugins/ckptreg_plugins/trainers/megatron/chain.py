"""The optimizers that a job chains, and the groups and counts that each of them loads.

Muon comes before Adam. Under expert parallelism each is followed by a second one for the experts,
unless it is layer-wise: that one spreads whole parameters over the ranks, and holds both kinds.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Note, Optimizer
from ckptreg_plugins.trainers.megatron import groups, names
from ckptreg_plugins.trainers.megatron.common import SourceDetails
from ckptreg_plugins.trainers.megatron.job import Job

Kind = Literal["distributed", "mixed", "fp32"]
"""Megatron's three optimizers. The last keeps no masters."""

_NO_RATES = Note(
    "info",
    "Megatron 0.19 and later find a parameter group by the job's --lr and --min-lr, which "
    "the source lacks. For those versions, give both with -w max_lr= and -w min_lr=.",
)
_NO_EP = Note(
    "info",
    "The source had expert parallelism and the layout has none, so the experts share the other "
    "parameters' optimizer. A job with expert parallelism cannot load that: add ep=N to --layout.",
)


@frozen
class Link:
    """One optimizer of the chain."""

    kind: Kind
    members: Sequence[str]
    for_experts: bool
    state_dict: Mapping[str, Any]
    """What it loads besides its parameters' slots."""


def kind_of(job: Job, is_beside_adam: bool = False) -> Kind:
    """The kind of optimizer that the job has. Unless distributed, the model's dtype decides."""
    checkpoint, asked = job.checkpoint, job.options.distributed_optimizer
    source = SourceDetails.of(checkpoint)
    if asked is None and source:
        asked = source.distributed
    elif asked is None:  # before 0.20 there is no distributed Adam beside Muon
        asked = not (checkpoint.optimizer and groups.beside_adam(checkpoint.optimizer.state))
    if asked and not is_beside_adam:
        return "distributed"
    narrow = (w.dtype.name in ("bfloat16", "float16") for w in checkpoint.model.values())
    return "mixed" if any(narrow) else "fp32"


def links(job: Job, optimizer: Optimizer, step: Any) -> tuple[list[Link], list[Note]]:
    listed, notes = groups.for_megatron(optimizer, job.checkpoint.model)
    listed = groups.with_rates(listed, job.options.rates)
    notes += [_NO_RATES] if groups.lack_rates(listed) else []
    others, apart = groups.beside_adam(optimizer.state), _has_experts_apart(job, listed)
    if not apart and "ep" not in job.layout.axes and _were_apart(listed):
        notes.append(_NO_EP)
    # The members of each group's kind: beside Adam or not, and experts or not.
    members: dict[tuple[bool, bool], list[str]] = {}
    for name in map(str, optimizer.state):
        members.setdefault((name in others, apart and ".experts." in name), []).append(name)
    parts = [[key] for key in sorted(members, key=lambda key: (not key[0], key[1]))]
    if others and _is_layer_wise(job):
        parts = [[k for (k,) in parts if k[0]], *(part for part in parts if not part[0][0])]
    elif job.args.get("overlap_param_gather_with_optimizer_step") and _is_interleaved(job):
        parts.insert(0, parts[0])  # the first virtual stage has an optimizer of its own

    scaler = {key: optimizer.extra[key] for key in optimizer.extra.keys() & {"grad_scaler"}}
    result = []
    for keys in parts:
        (is_other, for_experts), kind = keys[0], kind_of(job, keys[0][0])
        counted = {} if step is None or is_other else {"step": kit.step_count(step)}
        inner: dict[str, Any] = {
            "param_groups": [
                group | counted
                for key in keys
                for group in _groups(job, listed, members[key], *key)
            ]
        }
        if kind != "distributed":
            inner["state"] = (
                {"common_step": step} if counted and _counts_in_state(job, notes) else {}
            )
        state_dict = (inner if kind == "fp32" else {"optimizer": inner}) | scaler
        held = [name for key in keys for name in members[key]]
        result.append(Link(kind, held, for_experts, state_dict))
    return result, list(dict.fromkeys(notes))


def _groups(
    job: Job,
    listed: Sequence[groups.Group],
    members: Sequence[str],
    is_other: bool,
    for_experts: bool,
) -> list[dict[str, Any]]:
    """The groups that `members` need and no others, since a plain optimizer counts its groups."""
    own = [g for g in listed if groups.is_adams(g) != is_other] or listed
    own = [g for g in own if bool(g.get("is_expert_parallel")) == for_experts] or own
    model = job.checkpoint.model
    used = {i for name in members for i in groups.candidates(name, model[name], own, is_other)}
    made: list[dict[str, Any]] = []
    for group in (own[index] for index in sorted(used)):
        settings = {key: value for key, value in group.items() if key != "params"}
        settings["is_expert_parallel"] = for_experts
        made += [] if any(kit.trees.same(settings, each) for each in made) else [settings]
    return made


def _has_experts_apart(job: Job, listed: Sequence[groups.Group]) -> bool:
    """Whether the job has expert parallelism, and so an optimizer for the experts alone."""
    if job.has_new_layout or job.has_buckets or "ep" in job.layout.axes:
        return job.layout.size("ep") > 1
    return _were_apart(listed)


def _were_apart(listed: Sequence[groups.Group]) -> bool:
    return any(group.get("is_expert_parallel") for group in listed)


def _is_layer_wise(job: Job) -> bool:
    return (
        kind_of(job) == "distributed"
        or str(job.args.get("optimizer")).startswith("dist_")
        or bool(job.args.get("use_layer_wise_distributed_optimizer"))
    )


def _is_interleaved(job: Job) -> bool:
    return names.is_megatron(job.checkpoint.model) and len(job.stages) > job.layout.size("pp")


def _counts_in_state(job: Job, notes: list[Note]) -> bool:
    """Whether the job has torch's Adam. Transformer Engine's fails on a step in the state."""
    source = SourceDetails.of(job.checkpoint)
    if job.options.torch_adam is not None:
        return job.options.torch_adam
    if source and source.common_step is not None:
        return source.common_step
    is_torchs = job.transformer_impl != "transformer_engine"
    own, other = ("torch's", "Transformer Engine's")[:: 1 if is_torchs else -1]
    message = (
        f"The step is saved for {own} Adam. For a job with {other}, "
        f"give -w torch_adam={str(not is_torchs).lower()}."
    )
    notes.append(Note("info", message))
    return is_torchs
