"""The usual places of layers and experts, which their names are enough to tell."""

import re
from collections.abc import Collection, Mapping

from ckptreg.errors import OptionError
from ckptreg.layout.layout import Layout
from ckptreg.layout.numbering import number_in
from ckptreg.layout.rules import OnlyOn, Rule, Split
from ckptreg.tensor import Tensor

# What lies outside the layers is placed by the first of these that its name matches.
_EVERY_STAGE = re.compile(r"freqs|rotary|rope")
_AFTER = re.compile(r"mtp|embed_out|unembed")
_BEFORE = re.compile(r"emb|wte|wpe|patch|stem|vision|visual|audio|projector|project_in|input")
_ALSO_AFTER = re.compile(r"norm|ln_f|head|out|final|classifier|score|pooler")
_TIED = "tied_modules."  # DeepSpeed's one name for a weight that both ends use
_HALF = re.compile(r"(.*\.)?(en|de)coder\.")
_STACKED_EXPERTS = re.compile(r"(^|\.)(routed_|inner_)?experts\.")


def stage_rules(names: Collection[str], layout: Layout, count: int | None = None) -> list[Rule]:
    """Place on `pp` what the layout's rules do not, if the model has one list of layers.

    `count` is the number of layers that the config states. Prediction layers follow those.
    """
    if not (layers := _layers(names, count)):
        return []
    placed = {name: layout.rule_for(name).placements for name in names}
    placed = {name: own for name, own in placed.items() if "pp" in own}
    rules: dict[str, OnlyOn | None] = {}
    first, last = OnlyOn(0), OnlyOn(-1)
    if placed.keys().isdisjoint(layers):
        numbers = sorted(set(layers.values()))
        _require_even(len(numbers), layout.size("pp"))
        blocks = {number: OnlyOn(at, len(numbers)) for at, number in enumerate(numbers)}
        rules = {name: blocks[number] for name, number in layers.items()}
    else:  # in a V-shaped schedule the first rank has the last layer too
        low, high = (pick(layers, key=layers.__getitem__) for pick in (min, max))
        first = layout.rule_for(low).only_on.get("pp", first)
        last = layout.rule_for(high).only_on.get("pp", last)
    end, ordered = first, sorted(layers, key=layers.__getitem__)
    for name in names:
        if name in layers:
            end = last
        elif name.startswith(_TIED) and name not in placed:
            rules[name] = OnlyOn((0, -1))
        elif name not in placed:
            # An encoder's norm follows the encoder's layers, and so on.
            half = _HALF.match(name)
            own = [rules.get(k) for k in ordered if k.startswith(half[0])] if half else []
            ends = (own[0], own[-1]) if own and all(own) else (first, last)
            rules[name] = _outside_layers(name, layers, *ends, end)
    return [Rule(name, {"pp": placement}, exact=True) for name, placement in rules.items()]


def _layers(names: Collection[str], count: int | None) -> dict[str, int]:
    """The layer of each tensor in the model's one list. Heads and towers may have further lists."""
    lists: dict[str, dict[str, int]] = {}
    for name in names:
        if found := number_in(name, "pp"):
            lists.setdefault(name[: found.start()], {})[name] = int(found[0])
    if len(lists) > 1:
        ends = (_AFTER, _BEFORE, _ALSO_AFTER)
        lists = {key: own for key, own in lists.items() if not any(e.search(key) for e in ends)}
    if len(lists) == 2 and min(lists).replace("decoder", "encoder") == max(lists):
        decoder, encoder = (lists[key] for key in sorted(lists))
        start = max(encoder.values()) + 1
        return encoder | {name: start + number for name, number in decoder.items()}
    if len(lists) != 1:
        return {}
    ((prefix, layers),) = lists.items()
    if prefix.endswith("experts."):
        return {}
    return {name: number for name, number in layers.items() if not count or number < count}


def _require_even(count: int, size: int) -> None:
    if count % size:
        raise OptionError(
            f"pp={size} does not divide the model's {count} layers. For uneven stages, list each "
            'stage\'s layers in --rules, as in "*" = { pp = { layers = ["0-2", "3-6"] } }.'
        )


def _outside_layers(
    name: str, layers: Collection[str], first: OnlyOn | None, last: OnlyOn | None, by_order: OnlyOn
) -> OnlyOn | None:
    found = number_in(name, "pp")
    if found and next(iter(layers)).startswith(name[: found.start()] or "\0"):
        return last  # a prediction layer
    ends = ((_AFTER, last), (_EVERY_STAGE, None), (_BEFORE, first), (_ALSO_AFTER, last))
    module = name[: found.start()] if found else name
    return next((end for words, end in ends if words.search(module)), by_order)


def keyed_expert_rules(names: Collection[str], layout: Layout) -> list[Rule]:
    """Put experts that have a key each only on their ranks, and replicate all else over `ep`."""
    if not (found := {name: match for name in names if (match := number_in(name, "ep"))}):
        return []
    counts: dict[str, int] = {}
    for name, match in found.items():
        module = name[: match.start()]
        counts[module] = max(counts.get(module, 0), int(match[0]) + 1)
    rules = [Rule(name, {"ep": None}, exact=True) for name in names if name not in found]
    # Rules that place only some experts are a mistake, for which the writer names the others.
    if not any("ep" in layout.rule_for(name).placements for name in found):
        for module, count in counts.items():
            require_even_experts(count, layout.size("ep"), module.rstrip("._"))
        for name, match in found.items():
            place = OnlyOn(int(match[0]), counts[name[: match.start()]])
            rules.append(Rule(name, {"ep": place}, exact=True))
    return rules


def stacked_expert_rules(model: Mapping[str, Tensor]) -> list[Rule]:
    """Cut dim 0 of what a module called `experts` holds, if it holds stacks of matrices."""
    stacks = {name: t.shape for name, t in model.items() if _STACKED_EXPERTS.search(name)}
    counts = {shape[0] for shape in stacks.values() if len(shape) > 2}
    if not counts or any(not shape or shape[0] not in counts for shape in stacks.values()):
        return []
    return [Rule(name, {"ep": Split(0) if name in stacks else None}, exact=True) for name in model]


def require_even_experts(count: int, size: int, where: str) -> None:
    if count % size:
        raise OptionError(f"ep={size} does not divide the {count} experts of {where}.")
