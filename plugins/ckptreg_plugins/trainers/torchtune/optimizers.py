"""The forms of the optimizer in a recipe state, and the way between its rows and the weights'.

A recipe saves one optimizer by position or by name. With `optimizer_in_bwd` it saves one for each
parameter: under the parameter's name in 0.6, and under its position in `optimizers` since then.
"""

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Optimizer
from ckptreg_plugins.trainers.torchtune import convention

_EACH = "optimizers"


def _is_by_parameter(saved: Mapping[Any, Any]) -> bool:
    return _EACH in saved or "param_groups" not in saved


def _plain(key: Any) -> Any:
    return key.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")


def from_saved(saved: Mapping[Any, Any]) -> Optimizer:
    """One optimizer, keyed by position or by torchtune's names."""
    if not _is_by_parameter(saved):
        return Optimizer.from_tree(saved).rekeyed(lambda k: _plain(k) if isinstance(k, str) else k)
    each = {
        int(key) if _EACH in saved else _plain(key): Optimizer.from_tree(tree)
        for key, tree in saved.get(_EACH, saved).items()
    }
    state = {key: slots for key, own in each.items() for slots in own.state.values()}
    return Optimizer(state, [{**next(iter(each.values())).param_groups[0], "params": list(each)}])


def to_saved(optimizer: Optimizer, like: Mapping[Any, Any] | None) -> dict[Any, Any]:
    """The state dict in the form of the source's, or else by position, which every recipe loads."""
    numbered = optimizer.numbered()
    old = from_saved(like) if like else None
    if not (like and old and len(old.keys) == len(optimizer.keys)):
        return numbered.to_tree()
    if not _is_by_parameter(like):
        return numbered.rekeyed(Optimizer.from_tree(like).keys.__getitem__).to_tree()
    group = {**numbered.param_groups[0], "params": [0]}
    each = {}
    for at, (key, saved) in enumerate(like.get(_EACH, like).items()):
        # Only the optimizer that the scheduler drives has an initial_lr.
        own = {name: group.get(name, value) for name, value in saved["param_groups"][0].items()}
        state: dict[Any, Any] = {0: slots} if (slots := numbered.state.get(at)) else {}
        each[key] = Optimizer(state, [own]).to_tree()
    return {**like, _EACH: each} if _EACH in like else each


def in_torchtune_names(checkpoint: Checkpoint) -> Checkpoint:
    return kit.in_convention(checkpoint, convention.variant_for(checkpoint))


def parameters(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.model if name not in checkpoint.aliases]


def for_weights(optimizer: Optimizer, weights: Checkpoint) -> Optimizer:
    """Give torchtune's optimizer the names and the row order of the saved weights."""
    own = in_torchtune_names(evolve(weights, optimizer=None))
    if optimizer.is_positional:
        optimizer = optimizer.named(parameters(own), own.model)
    return kit.in_convention(evolve(own, optimizer=optimizer), "hf").optimizer or optimizer


def for_recipe(checkpoint: Checkpoint) -> Optimizer:
    """The inverse of `for_weights`, for one group. A recipe lists frozen parameters too."""
    own = in_torchtune_names(checkpoint)
    assert own.optimizer
    optimizer = own.optimizer.rekeyed(lambda key: own.aliases.get(key, key))
    return evolve(
        optimizer, param_groups=[{**optimizer.param_groups[0], "params": parameters(own)}]
    )
