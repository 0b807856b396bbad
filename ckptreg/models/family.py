"""Families that list their blocks, and conventions that say once how they store each block."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, ClassVar

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.containers.faults import parsing
from ckptreg.models import blocks
from ckptreg.models.architecture import HF, RUNNING, Architecture
from ckptreg.models.blocks import EXPERT, EXPERTS, HEADS, KV_HEADS, MLP, Block
from ckptreg.models.config import (
    CONFIG_FILE,
    Config,
    hf_config,
    normalised,
    settings_in,
    with_floats,
)
from ckptreg.models.operations import Fuse
from ckptreg.models.shapes import measured
from ckptreg.models.tables import Row, Table, expanded
from ckptreg.notes import Note

BlockRows = Mapping[str, Sequence[Row]]
"""The rows for each kind of block, in the order of the trainer's modules."""
ConfigFile = tuple[Mapping[str, Any], list[Note]]

# Settings that only ckptreg reads, and that no generated file gets.
_OURS = re.compile(r"ckptreg_.*|(moe|mtp|linear_attention)_layers")
_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
_USUAL_WINDOW = 4096  # of Mistral and of every Qwen
_STACKED_EXPERTS = [
    Row(
        f"{MLP}.experts.gate_up_proj",
        [f"{EXPERT}.{k}_proj.weight" for k in ("gate", "up")],
        Fuse((1, 1)),
    ),
    Row(f"{MLP}.experts.down_proj", f"{EXPERT}.down_proj.weight"),
]


class Convention:
    """How one trainer stores blocks and states settings. It serves every family of those blocks."""

    name: ClassVar[str]
    """The trainer's name. The names of its variants are this, or begin with it and a hyphen."""
    is_general: ClassVar[bool] = False
    """Whether it maps any model, with `recognises`, `to_torch` and `from_torch`, without rows."""

    def variants(self, family: "Family") -> Mapping[str, BlockRows]:
        """The rows of each variant. One that lacks any of the family's blocks is passed over."""
        return {}

    def has_variant(self, convention: str) -> bool:
        """Whether a convention's name is this one's, or that of one of its variants."""
        return f"{convention}-".startswith(f"{self.name}-")

    def variant(self, checkpoint: Checkpoint, apparent: str) -> str:
        """The variant that the trainer's files show, where the names look like `apparent`'s."""
        return apparent

    def target_variant(self, family: "Family", checkpoint: Checkpoint, first: str) -> str:
        """The variant to write this model in, where `first` is the writer's first choice."""
        return first

    def misfit(self, family: "Family", checkpoint: Checkpoint) -> int | None:
        """How many of the source's settings the family lacks. None if its shapes rule it out."""
        return 0

    def settings(self, family: "Family", checkpoint: Checkpoint) -> Mapping[str, Any]:
        """The settings in the trainer's own files, under the names that blocks use."""
        return {}

    def restate(
        self, checkpoint: Checkpoint, settings: Mapping[str, Any], layers: Sequence[int]
    ) -> Checkpoint:
        """Put a changed model's `settings` into the trainer's own files, if there are any.

        If the layers have moved, `layers` has the old number of each.
        """
        return checkpoint

    def mapping_notes(
        self, family: "Family", checkpoint: Checkpoint, source: str, target: str
    ) -> Iterable[Note]:
        """Notes on a change between any two trainers. Raise if that would give another model."""
        return ()

    def config_file(
        self, family: "Family", name: str, checkpoint: Checkpoint, config: Config
    ) -> ConfigFile | None:
        """The trainer's own file of settings. For any file, raise if `config` cannot be stated."""
        return None

    def map_values(
        self, family: "Family", checkpoint: Checkpoint, source: str, target: str
    ) -> Checkpoint:
        """Make the changes that rows cannot express. The model has transformers' names."""
        return checkpoint

    def recognises(self, checkpoint: Checkpoint) -> bool:
        """Whether the model has the names of this general convention."""
        return False

    def to_torch(self, checkpoint: Checkpoint, template: Checkpoint | None) -> Checkpoint:
        """The checkpoint with the names and shapes of torch's modules."""
        raise NotImplementedError

    def from_torch(self, checkpoint: Checkpoint, template: Checkpoint | None) -> Checkpoint:
        raise NotImplementedError


class Family(Architecture):
    """An architecture that is made of blocks. It works under every convention that has them all."""

    model_class: ClassVar[str]
    """The class of transformers that a generated `config.json` names."""
    parts: ClassVar[Sequence[Block]]
    """Its blocks, in the order of the modules of transformers' model."""
    rows: ClassVar[Sequence[Row]] = ()
    """The tensors that transformers fuses, stacks or reorders. `renames` apply to their names."""
    renames: ClassVar[Mapping[str, str]] = {}
    """The parts of the blocks' names that transformers spells otherwise, in order."""
    disk_renames: ClassVar[Mapping[str, str]] = {}
    """Further ones that `save_pretrained` applies, and that a running model lacks."""
    base_prefix: ClassVar[str | None] = None
    """The leading module, if checkpoints without it are common. That convention is `hf-base`."""
    biases: ClassVar[Mapping[str, str | bool]] = {}
    """The modules with a bias: always, or if a setting is true."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The family's settings that change its outputs, and what a `config.json` means by silence."""
    synonyms: ClassVar[Mapping[str, str]] = {}
    """The settings that its `config.json` has under other names than blocks use."""
    is_lookalike: ClassVar[bool] = False
    """Whether it yields to another family with the same weights, unless a config names it."""

    trainers: Callable[[], Sequence[Convention]] = staticmethod(tuple)
    """The installed conventions. The registry sets this."""

    def __init_subclass__(cls) -> None:
        if "parts" in vars(cls):
            cls.weights = [weight for block in cls.parts for weight in block.weights]
            cls.counts = {
                **Architecture.counts,
                **({"expert": EXPERTS} if cls.has("experts") else {}),
            }

    @classmethod
    def has(cls, kind: str) -> bool:
        """Whether the family has a block of this kind."""
        return any(block.kind == kind for block in cls.parts)

    def derived(self, config: Config) -> Mapping[str, Any]:
        """The settings that blocks use, and that follow from others of its `config.json`."""
        return {}

    def stated(self, config: Config, checkpoint: Checkpoint) -> Mapping[str, Any]:
        """The inverse of `derived`: what a generated `config.json` says of a model's form."""
        return {}

    def upcycled(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        """The `model_type` and settings of a mixture of equal experts that computes the same."""
        return {}

    @property
    def tables(self) -> Mapping[str, Table]:
        trainers = tuple(self.trainers())
        if trainers not in self._tables:
            self._tables[trainers] = self._make_tables(trainers)
        return self._tables[trainers]

    def convention(self, checkpoint: Checkpoint) -> str | None:
        found = super().convention(checkpoint)
        if found and self._trainer_misfit(checkpoint, found) is None:
            return None
        for trainer in self._own_trainers() if found else ():
            if found and (meant := trainer.variant(checkpoint, found)) != found:
                return meant if meant in self.tables else None
        return found

    def target_variant(self, checkpoint: Checkpoint, first: str) -> str:
        trainers = (each for each in self._own_trainers() if each.has_variant(first))
        return next((each.target_variant(self, checkpoint, first) for each in trainers), first)

    def coverage(self, checkpoint: Checkpoint, convention: str) -> int:
        find, names = self.tables[convention].find, _first_of_each(tuple(checkpoint.model))
        return sum(n for name, n in names.items() if find(name) or self.find_buffer(name))

    def misfit(self, checkpoint: Checkpoint, convention: str) -> tuple[int, int, bool, int]:
        """A key that is least for the best of the families that know equally many of the names."""
        table = self.tables[convention]
        found = {
            w for row in table.rows_of(_first_of_each(tuple(checkpoint.model))) for w in row.weights
        }
        lacking = sum(not (weight.optional or weight.name in found) for weight in self.weights)
        unlike = self._trainer_misfit(checkpoint, convention) or 0
        return lacking, unlike, self.is_lookalike, len(self.weights)

    def settings(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        found = (trainer.settings(self, checkpoint) for trainer in self._own_trainers())
        return {key: value for each in found for key, value in each.items() if value is not None}

    def config(self, checkpoint: Checkpoint) -> Config:
        file, config = hf_config(checkpoint), Config()
        # transformers reads only the family's own key, even if that is null.
        saved = {key: value for key, value in file.items() if self.synonyms.get(key) not in file}
        for each in self._unsaid(saved), self.settings(checkpoint), saved, checkpoint.config:
            given = normalised(each)
            given |= {ours: given[own] for ours, own in self.synonyms.items() if own in given}
            config = Config(trees.merged(config, given))
        if (heads := config.known(HEADS)) and KV_HEADS not in config:
            # The head counts are in the ratio of the projections' rows, also on a single rank.
            queries, keys = (self._row_count(checkpoint, name) for name in (blocks.Q, blocks.K))
            if queries and keys:
                config[KV_HEADS] = max(1, heads * keys // queries)
            elif saved:
                config[KV_HEADS] = heads
        with parsing("The model's config", "settings"):
            return Config({**config, **self.derived(config)})

    def measured_config(self, checkpoint: Checkpoint, convention: str) -> Config:
        """`config`, with the sizes and the kinds of layer that the model's tensors show."""
        return measured(self, self.config(checkpoint), checkpoint.model, convention)

    def has_bias(self, module: str, config: Config) -> bool:
        switch = self.biases.get(module, False)
        return bool(config.get(switch)) if isinstance(switch, str) else switch

    def optional_weights(self, checkpoint: Checkpoint) -> Mapping[str, bool]:
        table, config, wanted = self.tables[HF], self.config(checkpoint), {}
        optional = {weight.name for weight in self.weights if weight.optional}
        for row, numbers in filter(None, map(table.find, checkpoint.model)):
            module = row.weights[0].removesuffix(".weight")
            if f"{module}.bias" in optional:
                wanted[table.by_weight[f"{module}.bias"].name.format_map(numbers)] = self.has_bias(
                    module, config
                )
        return wanted

    def mapping_notes(self, checkpoint: Checkpoint, source: str, target: str) -> list[Note]:
        if source.partition("-")[0] == target.partition("-")[0]:  # one trainer's variants
            return []
        trainers = self._own_trainers()
        return [
            n for each in trainers for n in each.mapping_notes(self, checkpoint, source, target)
        ]

    def map_values(self, checkpoint: Checkpoint, source: str, target: str) -> Checkpoint:
        for trainer in self._own_trainers():
            checkpoint = trainer.map_values(self, checkpoint, source, target)
        return checkpoint

    def config_file(self, name: str, checkpoint: Checkpoint, config: Config) -> ConfigFile | None:
        made = [each.config_file(self, name, checkpoint, config) for each in self._own_trainers()]
        if name != CONFIG_FILE:
            return next(filter(None, made), None)
        stated = self.stated(config, checkpoint)
        settings, notes = self.hf_config(checkpoint, Config({**config, **stated}))
        kept = {key: value for key, value in settings.items() if not _OURS.fullmatch(key)}
        kept = with_floats(kept, like=self.defaults)
        kept = {self.synonyms.get(key, key): value for key, value in kept.items()}
        return kept | dict(stated), notes

    def hf_config(self, checkpoint: Checkpoint, config: Config) -> ConfigFile:
        """The settings for `config.json`. It asks for each one that changes the outputs."""
        found = {w for row in self.tables[HF].rows_of(checkpoint.model) for w in row.weights}
        switches = {
            key: f"{module}.bias" in found for module, key in reversed([*self.biases.items()])
        }
        config = Config(
            {**config, **{key: on for key, on in switches.items() if isinstance(key, str)}}
        )
        needed = [key for block in self.parts for key in block.settings]
        needed += self.defaults
        # A fused tensor may hide a size, which transformers would then take from its defaults.
        sizes = (size for weight in self.weights if weight.name in found for size in weight.shape)
        needed += [key for size in sizes for key in sorted(settings_in(size))]
        made = {"architectures": [self.model_class], "model_type": self.model_types[0]}
        note = Note("info", f"{CONFIG_FILE} is generated, for {self.model_class}.")
        return made | {key: config[key] for key in needed} | config, [note]

    def _unsaid(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a `config.json` leaves out, with the values that transformers takes."""
        if not saved:
            return {}
        has_window = saved["model_type"] == "mistral" or saved.get("use_sliding_window")
        defaults = {**({"sliding_window": _USUAL_WINDOW} if has_window else {}), **self.defaults}
        said = {key for key in saved if key != "rope_scaling"}
        if saved.get("rope_scaling") or saved.get("rope_parameters"):  # a null one is no statement
            said.add("rope_scaling")
        return {k: v for k, v in defaults.items() if said.isdisjoint({k, self.synonyms.get(k)})}

    @cached_property
    def _tables(self) -> dict[tuple[Convention, ...], dict[str, Table]]:
        return {}

    def _make_tables(self, trainers: Sequence[Convention]) -> dict[str, Table]:
        rows = {HF: self._hf_rows(self.rows, {**self.renames, **self.disk_renames})}
        running = self._hf_rows([*self.rows, *_STACKED_EXPERTS], self.renames)
        if running != rows[HF]:
            rows[RUNNING] = running
        if self.base_prefix:
            rows["hf-base"] = [row.renamed({self.base_prefix: ""}) for row in rows[HF]]
        kinds = {block.kind for block in self.parts}
        for trainer in trainers:
            for name, by_kind in trainer.variants(self).items():
                if kinds <= by_kind.keys():
                    rows[name] = self._own(r for k in by_kind if k in kinds for r in by_kind[k])
        return {
            name: Table(each, self.weights) for name, each in {**rows, **self.conventions}.items()
        }

    def _hf_rows(self, special: Sequence[Row], renames: Mapping[str, str]) -> list[Row]:
        by_weight = {name: row for row in reversed(self._own(special)) for name in row.weights}
        rows = (by_weight.get(w.name) or Row(w.name, w.name) for w in self.weights)
        return [row.renamed(renames) for row in dict.fromkeys(rows)]

    def _own(self, rows: Iterable[Row]) -> list[Row]:
        """The rows, for weight and bias, whose weights this family has."""
        known = {weight.name for weight in self.weights}
        return [plain for row in rows for plain in expanded(row, known)]

    def _own_trainers(self) -> list[Convention]:
        return [each for each in self.trainers() if any(map(each.has_variant, self.tables))]

    def _trainer_misfit(self, checkpoint: Checkpoint, convention: str) -> int | None:
        owners = (each for each in self.trainers() if each.has_variant(convention))
        return next((owner.misfit(self, checkpoint) for owner in owners), 0)

    def _row_count(self, checkpoint: Checkpoint, module: str) -> int | None:
        rows = filter(None, (t.by_weight.get(f"{module}.weight") for t in self.tables.values()))
        names = (row.name.format(layer=0) for row in rows if len(row.weights) == 1)
        found = (checkpoint.model[name] for name in names if name in checkpoint.model)
        return next((tensor.shape[0] for tensor in found if tensor.ndim), None)


@lru_cache(maxsize=2)
def _first_of_each(names: tuple[str, ...]) -> Counter[str]:
    """Count the names under those of layer 0 and expert 0. Every family asks about every one."""
    return Counter(_NUMBER.sub("0", name) for name in names)
