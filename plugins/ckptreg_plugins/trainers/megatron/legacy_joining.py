"""Joining what the legacy ranks hold of each parameter: its weight, or a slot of its state."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Comparison, Layout, Rule, Tensor
from ckptreg_plugins.trainers.megatron.legacy_ranks import EXPERT, Rank
from ckptreg_plugins.trainers.megatron.matching import State, UnnamedError
from ckptreg_plugins.trainers.megatron.names import EMBEDDING, HEAD


@frozen
class Joiner:
    dense: Layout
    experts: Layout
    """The tensor parallelism of each kind of parameter."""
    is_tied: bool

    @staticmethod
    def of(ranks: Sequence[Rank], rules: Sequence[Rule]) -> "Joiner":
        sizes, held = ranks[0].sizes, {name for rank in ranks for name in rank.weights}
        is_untied = ranks[0].args.get("untie_embeddings_and_output_weights", True)
        layouts = (Layout({"tp": size}, rules) for size in (sizes.tp, sizes.etp))
        return Joiner(next(layouts), next(layouts), not is_untied and EMBEDDING in held)

    def own_name(self, name: str) -> str:
        """A tied head is the embedding."""
        return EMBEDDING if self.is_tied and name == HEAD else name

    def join(self, held: Iterable[tuple[Rank, State]]) -> tuple[State, list[Comparison]]:
        """Join the ranks' slots. The comparisons check later stages' copies of an embedding."""
        holders: dict[tuple[int, str], list[tuple[Rank, Mapping[str, Any]]]] = defaultdict(list)
        for rank, own in held:
            for name, slots in own.items():
                holders[rank.place.pp, name].append((rank, slots))
        state: State = {}
        comparisons = []
        for (_, name), parts in holders.items():
            slots = self._slots(name, parts)
            if (first := state.setdefault(name := self.own_name(name), slots)) is slots:
                continue
            # Prediction layers bring a copy of all embeddings to their stage.
            if "embedding." not in name:
                raise kit.DamagedError(f"{parts[0][0].folder} has {name}, as an earlier stage has.")
            for slot, tensor in slots.items():
                if isinstance(tensor, Tensor) and tensor.ndim and slot in first:
                    what = f"the {slot} of {name}" if slot else name
                    problem = (
                        f"The last stage's copy of {what} differs, and the first stage's is kept"
                    )
                    comparisons.append(Comparison(first[slot], tensor, problem))
        return state, comparisons

    def _slots(self, name: str, parts: Sequence[tuple[Rank, Mapping[str, Any]]]) -> dict[str, Any]:
        tp = self.experts if EXPERT.fullmatch(name) else self.dense
        copies: list[list[Mapping[str, Any]]] = [[] for _ in range(tp.world_size)]
        for rank, slots in parts:
            copies[rank.tensor_rank(name)].append(slots)
        first, joined = parts[0][1], dict(parts[0][1])
        if not all(copies) or any(slots.keys() != first.keys() for _, slots in parts):
            raise UnnamedError("the tensor-parallel ranks have the state of different parameters")
        for slot, value in first.items():
            if isinstance(value, Tensor) and (value.ndim or not slot):
                if value.shape != parts[0][0].weights[name].shape:
                    raise UnnamedError(f"the {slot} of {name} has not its shape")
                own = [kit.replicated([slots[slot] for slots in each], name) for each in copies]
                joined[slot] = tp.join(name, own)
        return joined
