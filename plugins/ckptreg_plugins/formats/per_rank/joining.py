"""From each rank's tree to one checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Note, Tensor, TreeReadOptions, trees
from ckptreg_plugins.formats.per_rank.local_shards import (
    ByRank,
    LocalShards,
    RankInfo,
    joined,
    joined_moment,
)
from ckptreg_plugins.formats.per_rank.stages import Stages, named_optimizer

Held = Mapping[int, Any]
"""What each rank has at one place in the tree."""


class TreeJoiner:
    """Joins the model and the optimizer. Other state is shared where equal, and else per rank."""

    def __init__(self, folder: str, ranks: Sequence[dict[Any, Any]], options: TreeReadOptions):
        self._folder, self._ranks = folder, ranks
        self._options = evolve(options, param_names=None)
        self._notes: list[Note] = []
        self._joined: dict[int, tuple[Tensor, ByRank]] = {}
        self.slice_lengths: dict[Any, list[int]] = {}
        """For each key of an optimizer that FSDP1 left in flat slices, each rank's length."""

        outline = trees.map_leaves(
            ranks[0], lambda n: Tensor.zeros(n.dtype, n.shape) if isinstance(n, LocalShards) else n
        )
        envelope = kit.checkpoint_from_tree(outline, self._options).envelope
        self._model_path, self._order = envelope.model_path, options.param_names
        self._optimizer_paths: list[trees.Path | None] = [
            path for path, _, _ in envelope.optimizers
        ] or [envelope.optimizer_path]
        self._models = self._at(self._model_path)
        self._lists_names, self._had_positions = envelope.lists_param_names, False
        self.stages = Stages.of(list(self._models.values())) if self._models else None
        self.empty_groups = False
        """Whether a stage's optimizer has a group without parameters."""
        if self.stages:
            self._use_global_names(self.stages)

    def local_shards_of(self, tensor: Tensor) -> ByRank | None:
        """What a tensor of the checkpoint was joined from, if it was not plain."""
        return self._joined[id(tensor)][1] if id(tensor) in self._joined else None

    @property
    def infos(self) -> list[RankInfo]:
        """What the files say of their ranks, once for each sharded tensor."""
        return [local.info for _, by_rank in self._joined.values() for local in by_rank.values()]

    def checkpoint(self) -> Checkpoint:
        shared, rank_state = kit.separate_rank_state(self._ranks, self._join)
        if self.stages and (path := self._model_path) is not None:
            model = trees.get(shared, path)
            order = [key for key in kit.stages.joined_names(self._models.values()) if key in model]
            shared = trees.replaced(shared, path, trees.like(model, [(k, model[k]) for k in order]))
        options = self._options
        if self.slice_lengths and len(self._optimizer_paths) > 1:
            # Only one optimizer's flat slices can be named, so the others stay each rank's own.
            del self._optimizer_paths[1:]
            self.slice_lengths.clear()
            shared, rank_state = kit.separate_rank_state(self._ranks, self._join)
            options = evolve(options, optimizer_key=trees.dotted(self._optimizer_paths[0] or ()))
        checkpoint = kit.checkpoint_from_tree(shared, options)
        if self.stages and checkpoint.optimizer:
            by_position, listed = self._had_positions, self._lists_names
            envelope = evolve(
                checkpoint.envelope, integer_keys=by_position, lists_param_names=listed
            )
            checkpoint = evolve(checkpoint, envelope=envelope)
        return evolve(checkpoint, rank_state=rank_state, notes=(*checkpoint.notes, *self._notes))

    def _use_global_names(self, stages: Stages) -> None:
        """Rename each rank's model, and give all ranks' optimizers names and the same groups."""
        ranks = list(self._ranks)
        for rank in range(len(ranks)):
            model = trees.get(ranks[rank], self._model_path or ())
            renamed = trees.like(
                model, [(stages.global_name(key, rank), value) for key, value in model.items()]
            )
            ranks[rank] = trees.replaced(ranks[rank], self._model_path or (), renamed)
        for path in self._optimizer_paths:
            saved = self._at(path)
            if not saved or path is None:
                continue
            if "param_groups" not in saved[0]:  # torch's flattened form
                for rank, tree in saved.items() if stages.renumbered else ():
                    flat = kit.Optimizer.from_flat_tree(tree)
                    flat = flat.rekeyed(lambda key: stages.global_name(key, rank))  # noqa: B023
                    ranks[rank] = trees.replaced(ranks[rank], path, flat.to_flat_tree())
                continue
            named = [named_optimizer(tree, stages, r, self._order) for r, tree in saved.items()]
            if len(parts := [each for each in named if each]) < len(named):
                raise kit.UnsupportedError(
                    f"The ranks of {self._folder} hold different parameters, and each numbers its "
                    "own optimizer state. Give -r param_names=FILE with the whole model's names, "
                    "save that state with get_state_dict, or read the model's files alone."
                )
            self._had_positions |= kit.Optimizer.from_tree(saved[0]).is_positional
            self.empty_groups |= any(not g["params"] for each in parts for g in each.param_groups)
            self._require_stages_in_step(parts)
            groups = kit.stages.joined_groups(parts)
            for rank, part in enumerate(parts):
                tree = {"state": dict(part.state), "param_groups": groups, **part.extra}
                ranks[rank] = trees.replaced(ranks[rank], path, tree)
        self._ranks = ranks
        self._models = self._at(self._model_path)

    def _require_stages_in_step(self, parts: Sequence[kit.Optimizer]) -> None:
        """Refuse stages from two saves. One expert may lag, so each rank's highest step counts."""
        found = ([part.greatest_step(group) for group in part.param_groups] for part in parts)
        steps = {rank: max(filter(None, own)) for rank, own in enumerate(found) if any(own)}
        if odd := [rank for rank, step in steps.items() if step != steps[min(steps)]]:
            raise kit.DamagedError(
                f"In {self._folder} the optimizer of rank {kit.some(odd)} is at another step than "
                f"that of rank {min(steps)}: the files are from two saves."
            )

    def _at(self, path: trees.Path | None) -> Held:
        with kit.parsing(self._folder, "as one run's files"):
            ranks = [] if path is None else self._ranks
            return {rank: dict(trees.get(tree, path or ())) for rank, tree in enumerate(ranks)}

    def _name(self, path: trees.Path) -> str:
        return f"{self._folder}: {trees.dotted(path)}"

    def _join(self, path: trees.Path, held: Held) -> Any:
        if path in self._optimizer_paths:
            return self._optimizer(path, held)
        in_model = bool(path) and path[:-1] == self._model_path
        if any(isinstance(node, LocalShards) for node in held.values()) or (
            in_model and all(isinstance(node, Tensor) for node in held.values())
        ):
            return self._common(path, held)
        return NotImplemented

    def _common(self, path: trees.Path, held: Held) -> Any:
        """The one value of an entry that all ranks must share."""
        first = next(iter(held.values()))
        for kind in (LocalShards, Tensor, dict):
            if len({isinstance(node, kind) for node in held.values()}) > 1:
                raise kit.DamagedError(
                    f"The ranks disagree on what {self._name(path)} is. Are they from two runs?"
                )
        if isinstance(first, LocalShards):
            if moment := joined_moment(held, self._name(path)):
                return moment.record
            tensor = joined(held, self._name(path))
            self._joined[id(tensor)] = tensor, held
            return tensor
        if isinstance(first, Tensor):
            return kit.replicated(held, self._name(path))
        if isinstance(first, dict):
            entries = kit.by_key(held).items()
            return trees.like(first, [(k, self._common((*path, k), v)) for k, v in entries])
        if type(first) in (list, tuple) and any(isinstance(n, LocalShards | dict) for n in first):
            items = kit.by_key({rank: dict(enumerate(node)) for rank, node in held.items()})
            return type(first)(self._common((*path, at), each) for at, each in items.items())
        if not all(trees.same(first, node) for node in held.values()):
            message = f"The ranks disagree on {trees.dotted(path)}, and rank {min(held)}'s is kept."
            self._notes.append(Note("warning", message, about="optimizer", is_fault=True))
        return first

    def _optimizer(self, path: trees.Path, held: Held) -> Any:
        if "param_groups" not in held[0]:  # torch's flattened form
            return self._common(path, held)
        with kit.parsing(self._name(path), "optimizer state"):
            groups = _joined_members({rank: saved["param_groups"] for rank, saved in held.items()})
            states = kit.by_key({rank: saved.get("state", {}) for rank, saved in held.items()})
            slots = {key: kit.by_key(ranks) for key, ranks in states.items()}
        self._require_one_step(slots)
        places = self._slice_places(slots)
        state = {
            key: {
                slot: self._sliced(key, values, places, (*path, key, slot))
                if places and _has_dims(values)
                else self._common((*path, "state", key, slot), values)
                for slot, values in saved.items()
            }
            for key, saved in slots.items()
        }
        rest = {r: {**saved, "state": {}, "param_groups": groups[r]} for r, saved in held.items()}
        return {**self._common(path, rest), "state": state}

    def _require_one_step(self, slots: Mapping[Any, Mapping[str, Held]]) -> None:
        """Refuse a rank on which every step differs. Only some may lag within one save."""
        steps = [each["step"] for each in slots.values() if len(each.get("step", ())) > 1]
        odd: list[int] = []
        for held in steps:
            first = next(iter(held.values()))
            if isinstance(first, LocalShards):
                return
            if not (odd := [rank for rank, step in held.items() if not trees.same(first, step)]):
                return
        if odd:
            raise kit.DamagedError(
                f"In {self._folder} the optimizer of rank {kit.some(odd)} is at another step than "
                f"that of rank {min(steps[-1])}: the files are from two saves."
            )

    def _slice_places(self, slots: Mapping[Any, Mapping[str, Held]]) -> dict[int, int] | None:
        """Each rank's place in its shard group, if the optimizer holds FSDP1's flat slices."""
        values = [
            (key, value)
            for key, saved in slots.items()
            for held in saved.values()
            if _has_dims(held)
            for value in held.values()
        ]
        if not values or not all(isinstance(v, Tensor) and v.ndim == 1 for _, v in values):
            return None
        model = {key: value for own in self._models.values() for key, value in own.items()}
        if all(key in model and model[key].shape == value.shape for key, value in values):
            return None
        key = next((key for key, value in model.items() if isinstance(value, LocalShards)), None)
        if key is None and not model and len(self._ranks) > 1:
            raise kit.NotFoundError(
                f"{self._folder} has FSDP1's flat optimizer slices. Only the model's files, "
                "which are not there, tell which ranks hold copies."
            )
        if key is None:
            return None
        places = {rank: _place(model.get(key)) for rank, model in self._models.items()}
        if None in places.values():
            raise kit.UnsupportedError(
                f"{self._folder} has flat optimizer slices, and a model that is not cut by FSDP "
                "alone. Save the optimizer with FSDP.optim_state_dict."
            )
        return {rank: place or 0 for rank, place in places.items()}

    def _sliced(self, key: Any, held: Held, places: Mapping[int, int], path: trees.Path) -> Tensor:
        copies: dict[int, dict[int, Tensor]] = {}
        for rank, piece in held.items():
            copies.setdefault(places[rank], {})[rank] = piece
        name = self._name(path)
        pieces = {place: kit.replicated(copies[place], name) for place in sorted(copies)}
        count = max(places.values()) + 1
        self.slice_lengths[key] = [pieces[p].numel if p in pieces else 0 for p in range(count)]
        return kit.join_slices(list(pieces.values()), name)


def _has_dims(held: Held) -> bool:
    return any(isinstance(node, Tensor | LocalShards) and node.shape for node in held.values())


def _place(local: Any) -> int | None:
    """A rank's place in its FSDP shard group. None if more than FSDP cuts this tensor."""
    if not isinstance(local, LocalShards) or local.info.coordinate is None:
        return None
    dims = [step.mesh_dim for step in local.spec.steps] if local.spec else [0]
    return local.info.coordinate[dims[0]] if len(dims) == 1 else None if dims else 0


def _joined_members(groups: Held) -> Held:
    """Each rank's groups, with the parameters that any rank has in them."""
    members: dict[int, dict[Any, None]] = {}
    for saved in groups.values():
        for index, group in enumerate(saved):
            members.setdefault(index, {}).update(dict.fromkeys(group["params"]))
    lists = {index: list(keys) for index, keys in members.items()}
    return {
        rank: [{**group, "params": lists[index]} for index, group in enumerate(saved)]
        for rank, saved in groups.items()
    }
