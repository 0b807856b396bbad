"""Naming a legacy checkpoint's optimizer state, one rank at a time.

The state is in the rank's file, or for the distributed optimizer in `distrib_optim.pt` beside it.
Under expert parallelism both are lists: the dense parameters' optimizer, and then the experts'.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import FlatUnit, Location, Tensor
from ckptreg_plugins.trainers.megatron import (
    bucket_contents,
    buckets,
    common,
    folder,
    groups,
    remainder_buckets,
)
from ckptreg_plugins.trainers.megatron.bucket_contents import Bucket
from ckptreg_plugins.trainers.megatron.legacy_joining import Joiner
from ckptreg_plugins.trainers.megatron.legacy_ranks import Rank
from ckptreg_plugins.trainers.megatron.matching import State, UnnamedError, only_match

Held = list[tuple[Rank, State]]

_GROUP = "ckptreg.group"
"""A slot that carries the index of a parameter's group until the ranks are joined."""


def is_in_buckets(ranks: Sequence[Rank]) -> bool:
    return any((rank.folder / folder.BUCKETS_FILE).exists() for rank in ranks)


def read(
    save: Location,
    ranks: Sequence[Rank],
    joiner: Joiner,
    model: Mapping[str, Tensor],
    schema: kit.Schema | None,
) -> common.OptimizerResult:
    if lacking := [rank for rank in ranks if rank.stored and not rank.tree.get("optimizer")]:
        raise UnnamedError(f"{lacking[0].folder.name} has none")
    # A stage without experts need not list their groups.
    saved = max((rank.tree.get("optimizer") for rank in ranks), key=lambda s: len(_groups(s)))
    if is_in_buckets(ranks):
        state, checks = joiner.join(_bucket_state(ranks, schema))
        checks += buckets.master_checks(state, model, "its name was not saved", fatal=not schema)
        group_of, known = None, tuple[str, ...]()
    elif any("state" in _inner(link) for link in _links(saved)):
        state, checks = joiner.join((rank, rank.named(_plain_state(rank))) for rank in ranks)
        group_of = {name: slots.pop(_GROUP) for name, slots in state.items()}
        known = ("state", "fp32_from_fp16_params")
    else:
        raise UnnamedError(f"there is no {folder.BUCKETS_FILE}")
    optimizer, notes = groups.named_optimizer(state, model, saved, group_of)
    others = (k for rank in ranks for k in groups.unread_keys(rank.tree.get("optimizer"), known))
    notes += kit.unread_entries(others, f"the optimizer in {save}", "optimizer")
    return optimizer, notes, checks


def _links(saved: Any) -> list[Any]:
    """The state of each optimizer in a chain. That of one which a rank does not save is empty."""
    if isinstance(saved, list):
        return [link for each in saved for link in _links(each)]
    return [saved or {}]


def _inner(link: Any) -> Any:
    return link.get("optimizer", link) or {}


def _groups(saved: Any) -> list[groups.Group]:
    return [group for link in _links(saved) for group in _inner(link).get("param_groups", ())]


def _is_for_experts(link: Any) -> bool:
    return any(group.get("is_expert_parallel") for group in _groups(link))


def _parameters(rank: Rank, for_experts: bool) -> dict[str, Tensor]:
    """The tensors that the experts' optimizer may have, or those that the others may."""
    are_apart = _is_for_experts(rank.tree.get("optimizer"))
    items = ((n, w) for n, w in rank.stored.items() if not n.endswith(remainder_buckets.BUFFERS))
    return {name: w for name, w in items if not are_apart or (".experts." in name) == for_experts}


def _plain_state(rank: Rank) -> State:
    """Name one rank's state. A group lists its parameters in model order, less the frozen ones."""
    state: State = {}
    for first, link in _numbered_links(rank):
        listed, masters = _groups(link), link.get("fp32_from_fp16_params")
        for index, group in enumerate(listed):
            slots = [dict(_inner(link)["state"].get(number, {})) for number in group["params"]]
            if masters:
                if len(masters[index]) != len(slots):
                    raise UnnamedError("a group mixes fp32 and 16-bit parameters")
                slots = [{"master": m, **s} for m, s in zip(masters[index], slots, strict=True)]
            weights = _parameters(rank, bool(group.get("is_expert_parallel")))
            free = [name for name in weights if name not in state]
            usual = [n for n in free if index in groups.candidates(n, weights[n], listed)]
            try:
                members = _members(rank, slots, usual)
            except UnnamedError:
                members = _members(rank, slots, free)  # the job had rules of its own
            for name, own in zip(members, slots, strict=True):
                state[name] = {**own, _GROUP: first + index}
    return state


def _numbered_links(rank: Rank) -> Iterator[tuple[int, Any]]:
    """Yield each of a rank's optimizers, after the number of groups that come before its own."""
    count = 0
    for link in _links(rank.tree.get("optimizer")):
        yield count, link
        count += len(_groups(link))


def _members(rank: Rank, slots: Sequence[Mapping[str, Any]], candidates: list[str]) -> list[str]:
    """Match each entry of a group to a parameter, by its master or else by its shape."""

    def take(at: int, name: str) -> int | None:
        if "master" in slots[at]:
            return at + 1 if kit.rounds_to(slots[at]["master"], rank.stored[name]) else None
        shapes = {tensor.shape for _, tensor in kit.trees.tensors(slots[at]) if tensor.ndim}
        return at + 1 if shapes <= {rank.stored[name].shape} else None

    def describe(at: int) -> str | None:
        return f"entry {at} of a group in {rank.folder.name}" if at < len(slots) else None

    return list(only_match(candidates, 0, take, describe))


@frozen
class _Share:
    """A rank's dense buckets or its experts', and the tensors that they may hold."""

    rank: Rank
    for_experts: bool
    buckets: Sequence[Bucket]
    """From the model's end to its start, as each bucket's contents are."""

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(reversed(_parameters(self.rank, self.for_experts).items()))

    def units(self, schema: kit.Schema | None) -> list[FlatUnit]:
        weights = self.weights
        if schema:
            return [bucket_contents.stated_unit(b, schema[str(b)], weights) for b in self.buckets]
        if remainder_buckets.are_in(self.buckets, weights):
            return remainder_buckets.units(self.buckets, weights, self.rank.args)
        return bucket_contents.inferred_units(self.buckets, weights)

    def is_foreign(self) -> bool:
        """Whether no bucket begins with the master of any of the weights."""
        masters = [bucket.master for bucket in self.buckets]
        flats = [weight.flatten() for weight in self.weights.values() if weight.ndim]
        return not any(kit.rounds_to(m[: flat.numel], flat) for m in masters for flat in flats)


def _bucket_state(ranks: Sequence[Rank], schema: kit.Schema | None) -> Held:
    shares = list(_shares(ranks))
    schema = schema and buckets.by_bucket(schema, [b for share in shares for b in share.buckets])
    held: Held = []
    failures, proved = [], set()
    for share in shares:
        try:
            cuts = list(map(Bucket.cut, share.buckets, share.units(schema)))
        except UnnamedError as error:
            failures.append((share, error))
        else:
            proved.add(share.for_experts)
            state = {name: slots for cut in cuts for name, slots in cut.items()}
            held.append((share.rank, share.rank.named(state)))
    for share, _ in failures:
        if share.for_experts in proved and share.is_foreign():
            raise kit.DamagedError(
                f"{share.rank.folder / folder.BUCKETS_FILE} is from another run, step or rank than "
                "the weights beside it: the other ranks' masters round to their weights, and these "
                "do not. -r optimizer=false takes the weights alone, and loses the optimizer."
            )
    if failures:
        raise UnnamedError(f"in {failures[0][0].rank.folder.name}, {failures[0][1]}")
    return held


def _shares(ranks: Sequence[Rank]) -> Iterator[_Share]:
    needed = set(ranks[0].sizes.needed())
    files = {rank: rank.folder / folder.BUCKETS_FILE for rank in ranks}
    savers = [r for r in ranks if (r.place in needed and r.stored) or files[r].exists()]
    loaded = ranks[0].folder.map(lambda rank: kit.load_torch_save(files[rank].open()), savers)
    for rank, saved in zip(savers, loaded, strict=True):
        links, gathered = _links(rank.tree.get("optimizer")), _links(saved)
        if len(links) != len(gathered):
            raise kit.DamagedError(
                f"{files[rank]} has the state of {len(gathered)} optimizer(s), and the "
                f"{folder.RANK_FILE} beside it lists {len(links)}. They are not from one run."
            )
        found: list[tuple[bool, Bucket]] = []
        for link, state in zip(links, gathered, strict=True):
            for bucket in buckets.from_gathered(state, ranks.index(rank)) if state else ():
                if any(flat.shape != (bucket.master.numel,) for flat in bucket.slots.values()):
                    raise kit.DamagedError(f"The slots in {files[rank]} differ in length.")
                # Buffers are numbered through the chain, so that a schema can name each.
                found.append((_is_for_experts(link), evolve(bucket, buffer=len(found))))
        for kind in dict.fromkeys(kind for kind, _ in found):
            yield _Share(rank, kind, [bucket for k, bucket in reversed(found) if k == kind])
