"""Reading the files of a `PipelineModule`: a bare state dict for each layer and tensor slice.

The job calls a tensor of layer 3 `3.weight`, and one of a tied layer `tied_modules.KEY.weight`. A
tied layer's file has only its number, so that name becomes an alias of the job's.
"""

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Location, RankGrid, Tensor
from ckptreg_plugins.trainers.deepspeed import folder
from ckptreg_plugins.trainers.deepspeed.model_files import ModelFiles, load_rank_file
from ckptreg_plugins.trainers.deepspeed.options import TiedLayers

TIED = "tied_modules."
_NAME = re.compile(r"(\d{1,6}|tied_modules\.[^.]+)\.(.+)", re.S)
_SAMPLE = 64  # elements that tell one tied layer from another of its shape


def layer_of(name: str) -> str | None:
    """The layer that a tensor belongs to: its number, or `tied_modules.KEY`."""
    return match[1] if (match := _NAME.fullmatch(name)) else None


def by_layer(entries: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The entries of each layer, under their names within it."""
    layers: dict[str, dict[str, Any]] = {}
    for name, value in entries.items():
        if match := _NAME.fullmatch(name):
            layers.setdefault(match[1], OrderedDict())[match[2]] = value
    return layers


@frozen
class Layers:
    """The layer files of one tensor-parallel rank, by the layer's number."""

    files: Mapping[str, Location]
    states: Mapping[str, Mapping[str, Any]]
    suffix: str

    @staticmethod
    def load(save: Location, size: int) -> list["Layers"]:
        """The files of each of `size` tensor-parallel ranks."""
        grids = RankGrid.find(save, folder.LAYER_FILE)
        folder.refuse_two_runs(grids)
        if not grids:
            return [Layers({}, {}, "")] * size
        grid, ranks = grids[0], []
        numbers = grid.numbers("layer")
        for number in numbers:
            grid.select("layer", number).complete({"layer": range(number, number + 1), "tp": size})
        for rank in range(size):
            files = {str(number): grid.files[number, rank] for number in numbers}
            states = dict(zip(files, save.map(load_rank_file, files.values()), strict=True))
            ranks.append(Layers(files, states, f"-model_{rank:02}" * ("tp" in grid.named_axes)))
        return ranks

    def file_name(self, layer: str | int) -> str:
        return f"layer_{int(layer):02}{self.suffix}-model_states.pt"

    def entries(self, layer: str, under: str | None = None) -> dict[str, Any]:
        return {f"{under or layer}.{name}": value for name, value in self.states[layer].items()}

    def given_to(self, stages: Sequence[ModelFiles], stated: TiedLayers) -> list[ModelFiles]:
        """Give a module to each stage that has none. A stage with experts has its own."""
        if all(stage.first["module"] is not None for stage in stages):
            if self.files and not stages[0].first["module"]:
                return self.given_to([stage.updated(module=None) for stage in stages], stated)
            for file in self.files.values():
                raise kit.DamagedError(
                    f"{file} is a layer of a pipeline, and {stages[0].grid.first.name} has all "
                    "the weights. Move away what is left from another run."
                )
            return list(stages)
        if not self.files:
            raise kit.NotFoundError(f"{stages[0].save} lacks the layer_*-model_states.pt files.")
        declared = [by_layer(_declared(stage)) for stage in stages]
        for stage, layers in zip(stages, declared, strict=True):
            numbers = filter(str.isdecimal, layers if stage.first["module"] is None else ())
            if lost := [self.file_name(layer) for layer in numbers if layer not in self.files]:
                raise kit.NotFoundError(
                    f"{stage.save} lacks {kit.some(lost)}, which {stage.grid.first.name} lists."
                )
        ties = self._ties(stages, declared, stated)

        # A layer that no stage lists, as a frozen one, is taken to go with the one before it.
        held = [[layer for layer in layers if layer in self.files] for layers in declared]
        owners = {layer: i for i, layers in reversed([*enumerate(declared)]) for layer in layers}
        bare = [index for index, stage in enumerate(stages) if stage.first["module"] is None]
        last = bare[0]
        for layer in self.files:
            if layer in owners:
                last = owners[layer]
            else:
                first = next(i for i in bare if ties[layer] in declared[i]) if layer in ties else 0
                held[max(last, first)].append(layer)
        return [
            self._with_module(stage, declared[index], held[index], ties, stages)
            if index in bare
            else stage
            for index, stage in enumerate(stages)
        ]

    def _with_module(
        self,
        stage: ModelFiles,
        declared: Iterable[str],
        numbers: Sequence[str],
        ties: Mapping[str, str],
        stages: Sequence[ModelFiles],
    ) -> ModelFiles:
        module: dict[str, Any] = OrderedDict()
        homes: dict[str, Location] = {}
        shared = dict(stage.first.get("shared_params") or {})
        for key in dict.fromkeys([*declared, *(ties[n] for n in numbers if n in ties)]):
            if layer := next((layer for layer in ties if ties[layer] == key), None):
                module |= (entries := self.entries(layer, key))
                homes |= dict.fromkeys(entries, self.files[layer])
            elif key.startswith(TIED):  # a stage with experts may have it
                saved = (item for each in stages for item in (each.first["module"] or {}).items())
                module |= {name: value for name, value in saved if layer_of(name) == key}
        for layer in sorted(numbers, key=int):
            module |= (entries := self.entries(layer))
            homes |= dict.fromkeys(entries, self.files[layer])
            if layer in ties:
                shared |= dict(zip(entries, self.entries(layer, ties[layer]), strict=True))
        return stage.updated(homes, module=module, shared_params=shared)

    def _ties(
        self,
        stages: Sequence[ModelFiles],
        declared: Sequence[Mapping[str, Mapping[str, Any]]],
        stated: TiedLayers,
    ) -> dict[str, str]:
        """For each file that holds a tied layer, that layer. Shapes and order tell which it is."""
        listed = {layer: shapes for layers in declared for layer, shapes in layers.items()}
        saved = {layer_of(name) for stage in stages for name in stage.first["module"] or ()}
        ties = {str(number): TIED + key for key, number in stated if number is not None}
        if wrong := [key for n, key in ties.items() if n not in self.files or key not in listed]:
            raise kit.OptionError(f"tied_layers has {kit.some(wrong)}, and no file is of that.")
        free = [layer for layer in self.files if layer not in listed and layer not in ties]
        for key in (key for key in listed if key.startswith(TIED)):
            if key.removeprefix(TIED) in dict(stated):
                continue
            fitting = [layer for layer in free if self._has(layer, listed[key])]
            fitting.sort(key=lambda layer: any(self._alike(layer, other) for other in ties))
            if fitting:
                ties[fitting[0]] = key
                free.remove(fitting[0])
            elif key not in saved:
                last = max(map(int, self.files))
                gaps = (self.file_name(n) for n in range(last + 2) if str(n) not in self.files)
                raise kit.NotFoundError(
                    f"{stages[0].save} lacks the file of {key}, which may be {next(gaps)}. "
                    f"If the job uses it only through forward_fn, it has none: give "
                    f"-r tied_layers={key.removeprefix(TIED)}:none."
                )
        # Each further use without a `forward_fn` has a file too.
        return ties | {
            layer: key for layer in free for tied, key in ties.items() if self._alike(layer, tied)
        }

    def _has(self, layer: str, shapes: Mapping[str, Any]) -> bool:
        state = self.states[layer]
        return all(
            name in state and shape in (None, state[name].shape) for name, shape in shapes.items()
        )

    def _alike(self, layer: str, other: str) -> bool:
        def same(a: Tensor, b: Tensor) -> bool:
            size = min(_SAMPLE, a.numel)
            return (
                a.shape == b.shape and a.flatten()[:size].tobytes() == b.flatten()[:size].tobytes()
            )

        return kit.trees.same(dict(self.states[layer]), dict(self.states[other]), same)


def _declared(stage: ModelFiles) -> dict[str, Any]:
    """The tensors that a stage's model file lists, each with its shape if that is known."""
    shapes = {name: shape for group in stage.param_shapes for name, shape in group.items()}
    others = (*(stage.first.get("buffer_names") or ()), *(stage.first["module"] or ()))
    return {**shapes, **{name: None for name in others if name not in shapes}}
