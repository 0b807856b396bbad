"""The canonical form: what every reader makes and every writer takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from attrs import Factory, evolve, frozen

from ckptreg.checkpoint import rank_keys, summary, trees
from ckptreg.checkpoint.optimizer import Optimizer
from ckptreg.checkpoint.packing import Envelope, pack
from ckptreg.checkpoint.roles import Role, find_roles
from ckptreg.checkpoint.unpacking import unpack
from ckptreg.errors import some
from ckptreg.layout import Layout
from ckptreg.notes import Note
from ckptreg.printing import Summarized
from ckptreg.tensor import Source, Tensor, view_key


@frozen
class Comparison:
    """Two tensors that should hold the same bits. The engine compares them while it converts."""

    left: Tensor
    right: Tensor
    problem: str
    """What it means if they differ, as a sentence without its full stop."""
    fatal: bool = False
    """Whether a difference stops the conversion. Otherwise it is a warning."""


@frozen
class FileSum:
    """The hash of a whole file, from a checksum list beside it. `check` verifies it."""

    file: Source
    algorithm: str
    """The hash's name in `hashlib`, such as `md5`."""
    expected: str
    """The hash in hex digits."""
    listed_in: str

    def mismatch(self, found: str) -> str:
        return (
            f"{self.file.name} is not the file that {self.listed_in} lists: "
            f"its {self.algorithm.upper()} is {found}, not {self.expected}."
        )


@frozen
class Origin:
    """Where a checkpoint was read from."""

    path: str
    format: str
    reason: str
    """Why that format was chosen."""
    files: Mapping[str, Source]
    """Every file that the reader opened, by its path."""


@frozen(repr=False, eq=False)
class Checkpoint(Summarized):
    """A training checkpoint, free of its format and layout. It holds no tensor data."""

    model: Mapping[str, Tensor] = Factory(dict)
    optimizer: Optimizer | None = None
    extra: Mapping[Any, Any] = Factory(dict)
    """Everything else that all ranks share: scheduler, step, config, further optimizers."""
    aliases: Mapping[str, str] = Factory(dict)
    """Each later name of a tied weight, and its first name. Both are in `model`."""
    module_state: Mapping[str, Any] = Factory(dict)
    """Entries of the model's state dict that are not tensors, such as `_extra_state`."""
    rank_state: Sequence[Mapping[Any, Any]] = ()
    """For each rank, the part of `extra` that is its own: RNG, data loader."""
    side_files: Mapping[str, Source] = Factory(dict)
    """Files that are copied along, such as a config or a tokenizer, by relative path."""
    layout: Layout | None = None
    envelope: Envelope = Factory(Envelope)
    notes: Sequence[Note] = ()
    comparisons: Sequence[Comparison] = ()
    """Extra equality checks to run. Replicas and tied weights are always checked."""
    file_sums: Sequence[FileSum] = ()
    origin: Origin | None = None
    config: Mapping[str, Any] = Factory(dict)
    """Settings of the model under the names of `config.json`. They outrank the side files."""
    convention: str | None = None
    """The naming convention, if it was stated or applied. Names alone do not show row order."""
    roles: Mapping[str, Role] = Factory(dict)
    """The roles that the files show, by first name. `find_roles` works out the rest."""

    @staticmethod
    def from_state_dict(
        state: Mapping[Any, Any], *, model_key: str | None = None, optimizer_key: str | None = None
    ) -> "Checkpoint":
        """View a state dict, bare or nested, as a checkpoint. Its tensors are not copied."""
        from ckptreg.checkpoint import torch_trees  # imports torch

        return Checkpoint.from_tree(torch_trees.lazy_tree(state), model_key, optimizer_key)

    def to_state_dict(self) -> dict[Any, Any]:
        """Read everything into torch tensors, nested as it was saved, without wrapper segments."""
        from ckptreg.checkpoint import torch_trees  # imports torch

        extra = rank_keys.pooled(self.extra, rank_keys.find_series(self.rank_state)[0])
        tree: dict[Any, Any] = torch_trees.real_tree(evolve(self, extra=extra).to_tree())
        return tree

    @staticmethod
    def from_tree(
        tree: Any,
        model_key: str | trees.Path | None = None,
        optimizer_key: str | trees.Path | None = None,
    ) -> "Checkpoint":
        """Take apart a saved tree of lazy tensors. A part whose key is not given is looked for."""
        notes: list[Note] = []
        entries, optimizer, extra, envelope = unpack(tree, model_key, optimizer_key, notes)
        model = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
        others = {name: value for name, value in entries.items() if name not in model}
        aliases = identical_views(model)
        return Checkpoint(model, optimizer, extra, aliases, others, envelope=envelope, notes=notes)

    def to_tree(
        self, keep_wrappers: bool = False, default_keys: tuple[str, str] = ("model", "optimizer")
    ) -> dict[Any, Any]:
        """The tree that the envelope describes. `default_keys` place the parts that it does not."""
        entries = {**self.model, **self.module_state}
        if self.module_state and entries.keys() == self.envelope.model_names.keys():
            entries = {name: entries[name] for name in self.envelope.model_names}
        parts = entries, self.optimizer, self.extra, self.envelope
        return pack(*parts, bool(self.rank_state), keep_wrappers, default_keys)

    def with_notes(self, *notes: Note) -> "Checkpoint":
        """The checkpoint with more lines for the report."""
        return evolve(self, notes=(*self.notes, *notes)) if notes else self

    def find_roles(
        self, buffers: Iterable[str] | None = None, frozen: Iterable[str] = ()
    ) -> dict[str, Role]:
        """The role of each model tensor, in order and under its first name.

        The evidence, strongest first, is a named optimizer, the user's globs, the recorded `roles`,
        `requires_grad`, and a guess from dtype, name and shape. If `buffers` is given, no other
        tensor is a buffer. A parameter that a named optimizer lacks is frozen.
        """
        optimizer = self.optimizer or Optimizer()
        return find_roles(self.model, self.aliases, optimizer, self.roles, buffers, frozen)

    def parts(self) -> dict[str, Any]:
        """All the state as one tree. Messages name a tensor by its path in it."""
        optimizer = self.optimizer or Optimizer()
        return {
            "model": {**self.model, **self.module_state},
            "optim": {key: dict(slots) for key, slots in optimizer.state.items()},
            "param_groups": [dict(group) for group in optimizer.param_groups],
            "optim_extra": dict(optimizer.extra),
            "extra": dict(self.extra),
            "rank_state": [dict(state) for state in self.rank_state],
        }

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor, labelled `model/<name>`, `optim/<name>/<slot>`, `extra/<path>`, ..."""
        for path, tensor in trees.tensors(self.parts()):
            yield "/".join(map(str, path)), tensor

    def __repr__(self) -> str:
        source = f" from {self.origin.path!r} ({self.origin.format})" if self.origin else ""
        optimizer = "an optimizer" if self.optimizer else "no optimizer"
        return f"<Checkpoint{source}: {len(self.model)} model tensors, {optimizer}>"

    def _summary_rows(self) -> Iterator[tuple[str, object]]:
        yield from summary.model_rows(self.model, self.aliases)
        rows = {
            "tied": some(f"{name} = {first}" for name, first in self.aliases.items()),
            "optimizer": self.optimizer and summary.optimizer_row(self.optimizer),
            "extra": some(self.extra, 10),
            "rank state": self.rank_state and f"{len(self.rank_state)} ranks",
            "layout": self.layout and self.layout.axes and self.layout,
            "side files": some(self.side_files),
        }
        yield from ((label, text) for label, text in rows.items() if text)
        yield from ((note.kind, note.message) for note in self.notes if note.kind != "info")


Transform = Callable[[Checkpoint], Checkpoint]


def identical_views(model: Mapping[str, Tensor]) -> dict[str, str]:
    """The aliases that the storage shows: each later name of the same bytes, and the first."""
    first: dict[Any, str] = {}
    aliases = {}
    for name, tensor in model.items():
        if (key := view_key(tensor)) and first.setdefault(key, name) != name:
            aliases[name] = first[key]
    return aliases
