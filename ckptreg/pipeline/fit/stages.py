"""Pipeline stages and experts, for the writers whose ranks go by the layout's rules alone."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import CkptregError, OptionError
from ckptreg.layout import Layout, Rule, Split
from ckptreg.layout.rules import layer_lists
from ckptreg.layout.stage_rules import (
    keyed_expert_rules,
    require_even_experts,
    stacked_expert_rules,
    stage_rules,
)
from ckptreg.models.config import hf_config
from ckptreg.models.model import Model
from ckptreg.notes import Note
from ckptreg.pipeline.other_models.mapping import split_rules

_HEADS = ("lm_head.weight", "output.weight", "embed_out.weight")
_EMBEDDINGS = ("embed_tokens.weight", "tok_embeddings.weight", "wte.weight", "embed_in.weight")


def require_stage_counts(rules: Iterable[Rule], layout: Layout) -> None:
    for rule in rules:
        for axis, layers in layer_lists(rule).items():
            if layout.size(axis) not in (1, len(layers.stages)):
                raise OptionError(
                    f"The rule {rule.match!r} lists the layers of {len(layers.stages)} ranks, "
                    f"and the layout has {axis}={layout.size(axis)}."
                )


def with_model_rules(model: Model, layout: Layout, given: Sequence[Rule]) -> Layout:
    """Add the family's splits, and the usual places of layers and experts."""
    tensors, is_configured = model.checkpoint.model, bool(layout.defaults)
    if layout.size("pp") > 1:
        layout = _with_defaults(layout, stage_rules(tensors, layout, _layer_count(model)))
    experts = keyed_expert_rules(tensors, layout) if layout.size("ep") > 1 else []
    splits = split_rules(model, layout.with_rules(experts))
    # transformers' plan is for stacked experts, and does not hold for those with a key each.
    layout = layout.with_rules(map(_without_ep, splits) if experts else splits)
    if not experts and "ep" in layout.uncovered(tensors):
        experts = stacked_expert_rules(tensors)
    layout = _with_defaults(layout, experts)
    stated = Layout(layout.axes, list(given))
    for name, tensor in tensors.items() if layout.size("ep") > 1 and not is_configured else ():
        split = layout.rule_for(name).placements.get("ep")
        if "ep" in stated.rule_for(name).placements or not isinstance(split, Split):
            continue
        if tensor.ndim > max(2, split.dim):
            require_even_experts(tensor.shape[split.dim], layout.size("ep"), name)
    return layout


def _with_defaults(layout: Layout, rules: Iterable[Rule]) -> Layout:
    """Defaults stay out of `ckptreg.json`: the next conversion works them out for its sizes."""
    return evolve(layout, defaults=(*layout.defaults, *rules))


def _without_ep(rule: Rule) -> Rule:
    return evolve(rule, placements={a: each for a, each in rule.placements.items() if a != "ep"})


def _layer_count(model: Model) -> int | None:
    config = {**hf_config(model.checkpoint), **model.checkpoint.config}
    count = config.get("num_hidden_layers") if config.get("num_nextn_predict_layers") else None
    return count if type(count) is int else None


def with_embeddings_tied(checkpoint: Checkpoint) -> Checkpoint:
    """Declare the tie that the config states, so that the two stages' copies are compared."""
    model, config = checkpoint.model, dict(checkpoint.config)
    with suppress(CkptregError):
        config = {**hf_config(checkpoint), **config}
    heads = [name for name in _HEADS if name in model]
    embeddings = [name for name in model if name.endswith(_EMBEDDINGS)]
    if config.get("tie_word_embeddings") is not True or not len(heads) == len(embeddings) == 1:
        return checkpoint
    if {*heads, *embeddings} & {*checkpoint.aliases, *checkpoint.aliases.values()}:
        return checkpoint
    return evolve(checkpoint, aliases={**checkpoint.aliases, heads[0]: embeddings[0]})


def with_tied_state_on_both(checkpoint: Checkpoint, layout: Layout) -> Checkpoint:
    """Give a tied weight's state to each of its names that lies on another stage.

    A stage has a copy of the weight, and its optimizer looks for the state under the stage's name.
    """
    if not (optimizer := checkpoint.optimizer):
        return checkpoint
    keys, copies = set(optimizer.keys), {}
    for pair in checkpoint.aliases.items():
        owner, other = pair if pair[0] in keys else pair[::-1]
        ours, theirs = (layout.rule_for(name).only_on.get("pp") for name in (owner, other))
        if not (ours and theirs and owner in keys) or other in keys:
            continue
        size = layout.size("pp")
        if theirs.coordinates(other, "pp", size) - ours.coordinates(owner, "pp", size):
            copies[other] = owner
    state = dict(optimizer.state)
    state.update(
        (name, optimizer.state[key]) for name, key in copies.items() if key in optimizer.state
    )
    groups = [
        {**g, "params": [*g["params"], *(k for k in copies if copies[k] in g["params"])]}
        for g in optimizer.param_groups
    ]
    optimizer = evolve(optimizer, state=state, param_groups=groups)
    notes = (
        Note("info", f"{name} is tied to {key} on another stage, and gets a copy of its state.")
        for name, key in copies.items()
    )
    return evolve(checkpoint, optimizer=optimizer).with_notes(*notes)
