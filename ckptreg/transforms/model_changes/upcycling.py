"""Turning each dense MLP into equal experts."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from attrs import evolve

from ckptreg import limits
from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.checkpoint.parameter_state import ParameterState, put_together, take_apart
from ckptreg.checkpoint.renaming import parameter_names, rename_parameters
from ckptreg.checkpoint.repeating import Successor, copied, repeat_parameters, with_values
from ckptreg.errors import OptionError, UnsupportedError, some
from ckptreg.models import blocks
from ckptreg.models.architecture import HF, RUNNING
from ckptreg.models.conventions import with_convention
from ckptreg.models.family import Family
from ckptreg.models.mapping import mapped
from ckptreg.models.model import Model
from ckptreg.notes import Note
from ckptreg.quantization.dequantizing import coded_tensors
from ckptreg.registry import registry, unshadowed
from ckptreg.tensor import DTYPES
from ckptreg.transforms.model_changes import slots
from ckptreg.transforms.model_changes.change import (
    TO_PLAIN,
    ModelChange,
    NextJob,
    require_count,
    restated,
    stale_notes,
    stated_settings,
)
from ckptreg.transforms.model_changes.tensors import SeededRows

_FLAG = "--upcycle"
_CHOSEN = "num_experts_per_tok"
_DENSE, _SPARSE = {"gated-mlp"}, {"gated-mlp", "router", "experts"}
_GATE = f"{blocks.MLP}.gate_proj.weight"
_MLP = [weight.name for weight in blocks.mlp().without_biases().weights]

Weights = dict[str, ParameterState]


def upcycle(experts: int) -> Transform:
    """Make each dense MLP this many equal experts, behind a small router. The logits stay."""
    require_count(_FLAG, experts, 2, limits.EXPERTS)
    return ModelChange(_FLAG, partial(with_experts, experts))


def with_experts(experts: int, model: Model, job: NextJob) -> Checkpoint:
    dense, sparse, settings = _counterpart(model)
    if coded := coded_tensors(model.checkpoint):
        raise UnsupportedError(
            f"{_FLAG} needs plain weights, and {some(coded, 3)} are quantized. {TO_PLAIN}"
        )
    notes = list(stale_notes(model.checkpoint))
    if model.convention not in sparse.tables:
        message = f"{model.convention} has no names for {sparse.name}, so it gets transformers'."
        notes.append(Note("warning" if job.keeps_names else "info", message))
        model = with_convention(model, HF)
    source, convention = model.checkpoint, model.convention
    # A dense model's names do not show whether a job or `save_pretrained` saved it.
    if convention == HF and not (source.origin and source.origin.format == HF):
        convention = RUNNING

    names, states = _mlp_names(model, dense)
    others = dict.fromkeys(parameter_names(source) - names.keys())
    mlps = mapped(rename_parameters(source, others), dense, model.convention, HF)
    width = mlps.config["intermediate_size"]
    settings |= {blocks.EXPERTS: experts, _CHOSEN: _chosen(model, job, experts)}
    settings |= dict.fromkeys(_width_settings(sparse), width)
    new = Model(source, lambda: (sparse, convention))
    checkpoint = evolve(restated(new, settings), convention=convention)

    mixtures = dict(_mixtures(take_apart(mlps), dense, sparse, experts))
    made = put_together(evolve(checkpoint, aliases={}), mixtures)
    made = made if convention == HF else mapped(made, sparse, HF, convention)
    checkpoint = _replaced(checkpoint, names, states, made, sparse)

    message = (
        f"The model becomes {sparse.name}, under {convention} names: each MLP is now {experts} "
        f"equal experts, of which a seeded router picks {settings[_CHOSEN]} for each token."
    )
    if source.optimizer:
        rule = slots.RULE.format("the rows of the MLP's gate")
        message += f" Each expert gets a copy of the optimizer's state. The routers get {rule}."
    if states:
        notes.append(Note("dropped", f"The dense MLPs' own state: {some(states, 3)}."))
    return checkpoint.with_notes(Note("info", message), *notes)


def _counterpart(model: Model) -> tuple[Family, Family, dict[str, Any]]:
    """The model's family, the mixture of experts that it becomes, and the settings for that."""
    dense, stated = model.family, stated_settings(model.checkpoint)
    kind = stated.get("model_type") or (dense and dense.name)
    if isinstance(dense, Family) and dense.has("experts"):
        raise UnsupportedError(f"{_FLAG} needs a dense model, and {kind} has experts already.")
    if isinstance(dense, Family) and model.has_tables and not model.foreign_type:
        settings = dict(dense.upcycled(model.checkpoint))
        kinds = {block.kind for block in dense.parts}
        for sparse in (offer.item for offer in unshadowed(registry().architectures)):
            if (
                not isinstance(sparse, Family)
                or settings.get("model_type") not in sparse.model_types
            ):
                continue
            if {block.kind for block in sparse.parts} - _SPARSE == kinds - _DENSE:
                if "auto_map" in stated:
                    raise UnsupportedError(f"{_FLAG} cannot change {kind}'s own code (auto_map).")
                if "model_type" in stated:
                    return dense, sparse, settings | {"architectures": [sparse.model_class]}
                del settings["model_type"]  # it would pass the few settings off as a whole config
                return dense, sparse, settings
    described = kind or f"a model with the names {some(model.checkpoint.model, 3)}"
    raise UnsupportedError(
        f"{_FLAG} knows no mixture of experts that is the counterpart of {described}. "
        "Llama and Mistral become Mixtral, and Qwen3 becomes Qwen3-MoE."
    )


def _chosen(model: Model, job: NextJob, experts: int) -> int:
    """The experts for each token: as the user or the template says, or else 2."""
    template = job.template.config.known(_CHOSEN) if job.template else None
    chosen: int = model.checkpoint.config.get(_CHOSEN, min(template or 2, experts))
    if type(chosen) is not int or not 1 <= chosen <= experts:
        raise OptionError(f"{_CHOSEN} must be from 1 to {experts}, not {chosen!r}.")
    return chosen


def _width_settings(sparse: Family) -> Iterator[str]:
    gate = _GATE.replace(blocks.MLP, blocks.EXPERT)
    return (str(weight.shape[0]) for weight in sparse.weights if weight.name == gate)


def _mlp_names(model: Model, dense: Family) -> tuple[dict[str, int], list[str]]:
    """The tensors of the MLPs, each with its layer, and the MLPs' entries that are no weights."""
    checkpoint, table = model.checkpoint, dense.tables[model.convention]
    found = ((name, table.find(name)) for name in checkpoint.model)
    names = {name: each[1]["layer"] for name, each in found if each and each[0].weights[0] in _MLP}
    if not names:
        raise UnsupportedError(f"{_FLAG} finds no MLP in the model.")
    module = table.by_weight[_GATE].name.rsplit(".", 2)[0]
    modules = tuple({f"{module.format(layer=layer)}." for layer in names.values()})
    rest = [k for k in parameter_names(checkpoint) if k.startswith(modules) and k not in names]
    states = [k for k in rest if k in checkpoint.module_state or k.endswith("._extra_state")]
    tied = names.keys() & {*checkpoint.aliases, *checkpoint.aliases.values()}
    if others := [name for name in rest if name not in states]:
        raise UnsupportedError(f"{_FLAG} cannot give experts the MLP's {some(others, 3)}.")
    if tied:
        raise UnsupportedError(f"{_FLAG} cannot keep the ties of {some(sorted(tied), 3)}.")
    return names, states


def _mixtures(
    mlps: Weights, dense: Family, sparse: Family, experts: int
) -> Iterator[tuple[str, ParameterState]]:
    """The experts and the routers for the MLPs. Both have the names of transformers' files."""
    homes = sparse.tables[HF].by_weight
    for name, weight in mlps.items():
        row, numbers = dense.tables[HF].find(name) or (None, {})
        assert row, "the mapping gave only names of the table"
        home = homes[row.weights[0].replace(blocks.MLP, blocks.EXPERT)].name
        for expert in range(experts):
            own = weight.slots and copied(dict(weight.slots))
            copy = evolve(weight, tensor=copied(weight.tensor), slots=own)
            yield home.format(**numbers, expert=expert), copy
        if row.weights[0] == _GATE:
            router = homes[f"{blocks.ROUTER}.weight"].name.format_map(numbers)
            yield router, _router(name, weight, experts, numbers["layer"])


def _router(name: str, gate: ParameterState, experts: int, layer: int) -> ParameterState:
    """A new router. It has the inputs of the MLP's gate, whose state shows their scale."""
    values = SeededRows(DTYPES["float32"], (experts, gate.tensor.shape[1]), layer)
    state = copied(dict(gate.slots or {}))
    for slot, value in (gate.slots or {}).items():
        if not slots.is_scalar(value):
            slots.require_known(name, slot, value, gate.tensor, _FLAG)
            state[slot] = slots.starting_rows(slot, value, values)
    weight = with_values(gate.tensor, lambda old: values.cast(old.dtype))
    return evolve(gate, tensor=weight, slots=gate.slots and state)


def _replaced(
    checkpoint: Checkpoint,
    names: Mapping[str, int],
    states: list[str],
    made: Checkpoint,
    sparse: Family,
) -> Checkpoint:
    """Put the tensors of `made` where the MLPs' were, in the model and in the optimizer."""
    table, weights = sparse.tables[str(checkpoint.convention)], take_apart(made)
    group_of = {name: weight.group for name, weight in take_apart(checkpoint).items()}
    anchors = {(layer, group_of[name]): name for name, layer in names.items()}
    successors: dict[str, list[Successor]] = {name: [] for name in (*names, *states)}
    for position, name in enumerate(sorted(weights, key=table.position)):
        layer = (table.find(name) or (None, {}))[1]["layer"]
        successors[anchors[layer, weights[name].group]].append(Successor(name, layer, position))
    result = repeat_parameters(evolve(checkpoint, comparisons=()), successors)
    optimizer, layout = result.optimizer, result.layout
    if optimizer and made.optimizer:
        kept = {key: each for key, each in optimizer.state.items() if key not in weights}
        state = {**kept, **made.optimizer.state}
        optimizer = evolve(optimizer, state={k: state[k] for k in optimizer.keys if k in state})
    if layout:  # experts are cut otherwise than an MLP, and the family knows how
        layout = evolve(layout, rules=[rule for rule in layout.rules if rule.match not in weights])
    return evolve(
        result,
        model={**result.model, **made.model},
        optimizer=optimizer,
        layout=layout,
        comparisons=checkpoint.comparisons,
    )
