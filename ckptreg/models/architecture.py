"""The base class of a model family, which derives detection and split rules from its tables."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, trees
from ckptreg.layout import Rule, Split
from ckptreg.models.config import Config, hf_config, normalised
from ckptreg.models.tables import Patterns, Row, Table, Weight, as_glob, placeholders
from ckptreg.notes import Note

HF = "hf"
"""The convention that every family has. It is what `save_pretrained` writes."""
RUNNING = "hf-stacked"
"""The names of a running model of transformers, where they differ."""


class Architecture:
    """A family of models. Most need only the tables. See docs/how-to/adding-a-family.md."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]] = ()
    """The values of `model_type` in `config.json` for which the tables hold."""
    weights: ClassVar[Sequence[Weight]] = ()
    conventions: ClassVar[Mapping[str, Sequence[Row]]] = {}
    """The conventions besides `hf`. If two match a model's names equally, the earlier wins."""
    buffers: ClassVar[Sequence[str]] = ()
    """Tensors that a model computes for itself. A change of convention leaves them out."""
    counts: ClassVar[Mapping[str, str]] = {"layer": "num_hidden_layers"}
    """For each placeholder, the setting that counts it. The one called `expert` is cut by `ep`."""

    def convention(self, checkpoint: Checkpoint) -> str | None:
        """The convention that matches most of the model's names, or None if none matches half."""
        known = {convention: self.coverage(checkpoint, convention) for convention in self.tables}
        best = max(known, key=known.__getitem__)
        if 2 * known[best] <= len(checkpoint.model):
            return None
        rows = self.tables[best].rows_of(checkpoint.model)
        # An embedding and a head prove nothing: all kinds of model call them alike.
        return best if any(placeholders(row.weights[0]) for row in rows) else None

    def settings(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        """The settings in the family's own files, under the names that `config.json` uses."""
        return {}

    def config(self, checkpoint: Checkpoint) -> Config:
        """All known settings. `checkpoint.config` wins over `config.json`, then `settings`."""
        files = {**normalised(self.settings(checkpoint)), **normalised(hf_config(checkpoint))}
        return Config(trees.merged(files, normalised(checkpoint.config)))

    def restate(
        self, checkpoint: Checkpoint, settings: Mapping[str, Any], layers: Sequence[int]
    ) -> Checkpoint:
        """Put a changed model's `settings` into the family's own files, as a `Convention` does."""
        return checkpoint

    def config_file(
        self, name: str, checkpoint: Checkpoint, config: Config
    ) -> tuple[Mapping[str, Any], list[Note]] | None:
        """The content for `config.json` or another such file, if the family can make it.

        The model has Hugging Face names, and `config` includes the sizes that its shapes imply.
        """
        return None

    def optional_weights(self, checkpoint: Checkpoint) -> Mapping[str, bool]:
        """For each optional weight's Hugging Face name, whether the config calls for it."""
        return {}

    def mapping_notes(self, checkpoint: Checkpoint, source: str, target: str) -> list[Note]:
        """Notes on a change of convention. Raise if the target would compute another model."""
        return []

    def map_values(self, checkpoint: Checkpoint, source: str, target: str) -> Checkpoint:
        """Make the changes that rows cannot express. The model has Hugging Face names."""
        return checkpoint

    def split_rules(self, checkpoint: Checkpoint, convention: str) -> Sequence[Rule]:
        """How model parallelism cuts the tensors. Their shapes may be those of one rank."""
        config = self.config(checkpoint)
        rows = dict.fromkeys(self.tables[convention].rows_of(checkpoint.model))
        rules = [Rule(as_glob(row.name), self._placements(row, config)) for row in rows]
        return [*rules, *(Rule(as_glob(name), self._replicated) for name in self.buffers)]

    @property
    def tables(self) -> Mapping[str, Table]:
        return self._own_tables

    @cached_property
    def _own_tables(self) -> Mapping[str, Table]:
        rows = {HF: [Row(weight.name, weight.name) for weight in self.weights], **self.conventions}
        return {convention: Table(rows[convention], self.weights) for convention in rows}

    def coverage(self, checkpoint: Checkpoint, convention: str) -> int:
        """The number of the model's names that are buffers or match a row of `convention`."""
        find = self.tables[convention].find
        return sum(bool(find(name) or self.find_buffer(name)) for name in checkpoint.model)

    def find_buffer(self, name: str) -> tuple[str, Mapping[str, int]] | None:
        return self._buffers.find(name)

    @cached_property
    def _buffers(self) -> Patterns:
        return Patterns(self.buffers)

    @property
    def _replicated(self) -> dict[str, Split | None]:
        return dict.fromkeys(("tp", "ep") if "expert" in self.counts else ("tp",))

    def _placements(self, row: Row, config: Config) -> dict[str, Split | None]:
        weights = [weight for weight in self.weights if weight.name in row.weights]
        placements = self._replicated
        if "expert" in row.stacked:
            placements["ep"] = Split(row.stacked.index("expert"))
        elif "expert" in placeholders(row.name):
            del placements["ep"]  # a whole tensor on some ranks and not on others is no split
        if (dim := weights[0].tp) is None:
            return placements
        heads = math.gcd(*filter(None, (config.known(weight.heads) for weight in weights)))
        split: Split | None = Split(dim, heads=heads or None)
        for operation in reversed(row.operations):
            split = split and operation.split(split, config)
        del placements["tp"]
        if split:
            placements["tp"] = evolve(split, dim=split.dim + len(row.stacked))
        return placements
