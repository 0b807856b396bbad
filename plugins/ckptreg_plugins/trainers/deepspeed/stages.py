"""Dealing the layers of a `PipelineModule` to the stages of a new layout."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout
from ckptreg_plugins.trainers.deepspeed import experts
from ckptreg_plugins.trainers.deepspeed.details import Pipeline, pipeline_of
from ckptreg_plugins.trainers.deepspeed.layers import TIED, by_layer, layer_of
from ckptreg_plugins.trainers.deepspeed.options import TiedLayers, WriteOptions

_HOW = (
    "Give the job's engine.module.parts, as in -w parts=0,3,6, or rules with only_on. "
    "--to deepspeed-universal needs neither."
)


def is_pipeline(checkpoint: Checkpoint, layout: Layout) -> bool:
    """Whether the job is a `PipelineModule`. The names alone may be those of a `Sequential`."""
    if others := [n for n in (*checkpoint.model, *checkpoint.module_state) if not layer_of(n)]:
        if layout.size("pp") > 1:
            raise kit.OptionError(
                f"pp={layout.size('pp')} needs the names of a PipelineModule, such as 3.weight "
                f"and tied_modules.KEY.weight. The model has {kit.some(others, 3)}."
            )
        return False
    has_ties = any(name.startswith(TIED) for name in checkpoint.model)
    return has_ties or "pp" in layout.axes or pipeline_of(checkpoint) is not None


def with_tied_layers(checkpoint: Checkpoint, stated: TiedLayers) -> Checkpoint:
    """Give tied layers the numbers that the user states, as aliases.

    A format that lost the tie has a copy under the number, which must be equal and have no state.
    """
    model, layers, aliases = checkpoint.model, by_layer(checkpoint.model), dict[str, str]()
    trained = {layer_of(str(key)) for key in (checkpoint.optimizer or kit.Optimizer()).keys}
    for key, number in stated:
        tied, copy = layers.get(TIED + key), layers.get(str(number))
        if not tied or (copy and (str(number) in trained or _forms(copy) != _forms(tied))):
            raise kit.OptionError(
                f"-w tied_layers needs a layer {TIED}{key}, and a number that no other layer has."
            )
        if number is not None:
            aliases |= {f"{number}.{name}": f"{TIED}{key}.{name}" for name in tied}
    checks = [
        kit.Comparison(model[a], model[name], f"{a} differs from its tie {name}", fatal=True)
        for a, name in aliases.items()
        if a in model and model[a] != model[name]
    ]
    return evolve(
        checkpoint,
        model={**model, **{alias: model[name] for alias, name in aliases.items()}},
        aliases={**checkpoint.aliases, **aliases},
        comparisons=(*checkpoint.comparisons, *checks),
    )


def _forms(layer: Mapping[str, kit.Tensor]) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in layer.items()}


@frozen
class Stages:
    """The stages that hold each layer."""

    checkpoint: Checkpoint
    size: int
    holders: Mapping[str, Sequence[int]]
    ties: Mapping[str, str]
    """The number of each place where a tied layer has a file, and that layer."""
    source: Pipeline
    count: int
    """The least number of layers that the job has."""

    @staticmethod
    def of(checkpoint: Checkpoint, layout: Layout, options: WriteOptions) -> "Stages":
        size, source = layout.size("pp"), pipeline_of(checkpoint) or Pipeline()
        names: dict[str, list[str]] = {}
        for name in (*checkpoint.model, *checkpoint.module_state):
            names.setdefault(str(layer_of(name)), []).append(name)
        ties = {
            str(layer_of(alias)): str(layer_of(name))
            for pair in checkpoint.aliases.items()
            for alias, name in (pair, pair[::-1])
            if name.startswith(TIED) and not alias.startswith(TIED)
        }
        numbers = sorted(filter(str.isdecimal, names), key=int)
        count, parts = int(numbers[-1]) + 1 if numbers else 0, options.parts
        if parts and (len(parts) != size + 1 or parts[-1] < count):
            raise kit.OptionError(
                f"-w parts has {len(parts) - 1} stages of {parts[-1]} layers in all. The layout "
                f"has {size}, and the model at least {count} layers."
            )
        ruled = {layer: _ruled(layout, members) for layer, members in names.items()}
        ruled |= {layer: ruled[key][:1] for layer, key in ties.items() if not ruled[layer]}
        # Layer files are the same for any stages. Optimizer and expert files are not.
        matters = bool(checkpoint.optimizer or experts.counts_of(checkpoint.model))
        holders: dict[str, list[int]] = {}
        for layer in numbers:
            if not (parts or ruled[layer]) and matters:
                raise kit.OptionError(
                    f"Nothing says which of {size} stages has layer {layer}. {_HOW}"
                )
            own = [bisect_right(parts, int(layer)) - 1] if parts else ruled[layer] or [0]
            # Without ZeRO, a tied layer has only its number, and shows in being on two stages.
            again = [size - 1] if layer in source.last_ties and len(own) == 1 else []
            holders[layer] = sorted({*own, *again})
        for a, b in pairwise(numbers if matters else ()):
            if holders[a][0] > holders[b][0]:
                raise kit.OptionError(
                    f"The rules put layer {a} on stage {holders[a][0]} and layer {b} on stage "
                    f"{holders[b][0]}. A stage of DeepSpeed's is one run of consecutive layers."
                )
        for key in (key for key in names if key.startswith(TIED)):
            uses = [holders[layer][0] for layer in ties if ties[layer] == key]
            uses = uses or ([0] if source.ties and key in source.ties[0] else [])
            if not ruled[key] and matters and len(source.ties) > 1 and key not in source.last_ties:
                raise kit.OptionError(
                    f"No rule says which stages use {key}. Give one with only_on."
                )
            holders[key] = sorted({*uses, *(ruled[key] or [min(uses, default=0), size - 1])})
        stages = Stages(checkpoint, size, holders, ties, source, max(count, *parts, 0))
        stages._require_tied_files(options.tied_layers)
        return stages

    def _require_tied_files(self, stated: TiedLayers) -> None:
        known, in_module = (
            {*self.ties.values(), *(TIED + key for key, _ in stated)},
            self.moe_stages,
        )
        for key, stages in self.holders.items():
            if key.startswith(TIED) and key not in known and stages[0] not in in_module:
                raise kit.OptionError(
                    f"The source does not record the number of the layer {key}. Give it, as in "
                    f"-w tied_layers={key.removeprefix(TIED)}:0, or :none if the job uses that "
                    "layer only through forward_fn."
                )

    @property
    def moe_stages(self) -> set[int]:
        """The stages with experts. They keep their weights in the model file."""
        layers = map(layer_of, experts.counts_of(self.checkpoint.model))
        return {stage for layer in layers for stage in self.holders[str(layer)]}

    def part(self, stage: int) -> Checkpoint:
        """What one stage holds, under its own names and in its own order: tied layers first."""
        checkpoint = self.checkpoint
        known = self.source.ties[stage] if len(self.source.ties) == self.size else ()
        layers = [k for k, stages in self.holders.items() if stage in stages and k not in self.ties]
        tied = [*known, *(k for k in layers if k.startswith(TIED) or len(self.holders[k]) > 1)]
        order = {layer: tied.index(layer) if layer in tied else len(tied) for layer in layers}

        def held(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in entries.items() if layer_of(name) in order}

        if optimizer := checkpoint.optimizer:
            optimizer = optimizer.rekeyed(lambda name: name if layer_of(name) in order else None)
            groups = [
                {**group, "params": sorted(group["params"], key=lambda n: order[str(layer_of(n))])}
                for group in optimizer.param_groups
                if group["params"]  # DeepSpeed removes the empty ones
            ]
            if not groups:
                raise kit.OptionError(f"Stage {stage} of {self.size} would have nothing to train.")
            optimizer = evolve(optimizer, param_groups=groups)
        return evolve(
            checkpoint,
            model=held(checkpoint.model),
            module_state=held(checkpoint.module_state),
            aliases={
                a: name for a, name in held(checkpoint.aliases).items() if layer_of(name) in order
            },
            roles=held(checkpoint.roles),
            optimizer=optimizer,
        )

    def layer_files(self) -> dict[str, Mapping[str, Any]]:
        """The content of each layer's file, by stem."""
        states = by_layer({**self.checkpoint.model, **self.checkpoint.module_state})
        # A module without tensors needs an empty file, and a function does not mind having one.
        empty = self.source.empty_layers
        numbers = {
            *map(int, filter(str.isdecimal, states)),
            *(range(self.count) if empty is None else empty),
        }
        in_module = self.moe_stages
        return {
            f"layer_{number:02}-model_states": states.get(str(number), {})
            for number in sorted(numbers)
            if not in_module.issuperset(self.holders.get(str(number), [-1]))
            and len(in_module) < self.size
        }

    def __str__(self) -> str:
        def layers(stage: int) -> str:
            held = [layer for layer, stages in self.holders.items() if stage in stages]
            numbers = [k for k in held if k.isdecimal() and self.holders[k][0] == stage]
            span = ["-".join(dict.fromkeys([numbers[0], numbers[-1]]))] if numbers else []
            return " and ".join([*span, *(layer for layer in held if layer not in numbers)])

        return "; ".join(f"stage {stage} has {layers(stage)}" for stage in range(self.size))


def _ruled(layout: Layout, names: Sequence[str]) -> list[int]:
    """The stages on which the rules put a layer. None are given if no rule says."""
    size = layout.size("pp")
    stages = Layout({"pp": size}, layout.rules)
    if size == 1:
        return [0]
    unknown = set(stages.uncovered(names).get("pp", ()))
    found = {
        tuple(stage for stage in range(size) if stages.holds(name, stage))
        for name in names
        if name not in unknown
    }
    if len(found) > 1:
        raise kit.OptionError(f"The rules divide the layer of {names[0]} between stages.")
    return list(found.pop()) if found else []
