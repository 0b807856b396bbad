"""Which layers each pipeline stage has, and the flags that tell Megatron so.

Stages are given as their numbers of layers, in the model's order. With more of them than `pp`, they
are interleaved: they go round the pipeline's ranks.
"""

import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Layout
from ckptreg_plugins.trainers.megatron.names import LAYER, SIZE_ARGS

Stages = tuple[int, ...]

_REPEAT = re.compile(r"(?:\(([^)]+)\)|(.))\*(\d{1,4})")


def layers_of(names: Collection[str]) -> list[str]:
    """The name of one weight in each layer of the decoder."""
    layers = filter(None, map(LAYER.fullmatch, names))
    firsts = {int(layer[2]): layer[0] for layer in layers if layer[1] == "decoder.layers"}
    return [firsts[number] for number in sorted(firsts)]


def chosen(
    names: Collection[str], layout: Layout, given: Stages | None, args: Mapping[str, Any]
) -> Stages:
    """The stages that were given, or the source job's, or the rules', or else equal ones."""
    layers, pp = layers_of(names), layout.size("pp")
    if given:
        if sum(given) != len(layers) or len(given) % pp or (pp == 1 and len(given) > 1):
            raise kit.OptionError(
                f"-w stages has {len(given)} stages with {sum(given)} layers, and the model has "
                f"{len(layers)} layers for pp={pp}. Give a count for each rank of a pipeline, or "
                "as many for each if they are interleaved."
            )
        return given
    if pp == 1:
        return (len(layers),)
    found = _from_rules(layers, layout)
    if found is None and args.get(SIZE_ARGS["pp"]) == pp:
        with kit.parsing("The checkpoint's `args`", "Megatron settings"):
            found = _from_args(args, len(layers), pp)
    if found and sum(found) == len(layers) and not len(found) % pp:
        return found
    if len(layers) % pp:
        raise kit.OptionError(
            f"pp={pp} does not divide the model's {len(layers)} layers. For uneven stages, give "
            "each one's number of layers with -w stages=N,N,..., or place the layers with --rules."
        )
    return (len(layers) // pp,) * pp


def _from_rules(layers: list[str], layout: Layout) -> Stages | None:
    pp = layout.size("pp")
    pipeline = Layout({"pp": pp}, layout.rules, defaults=layout.defaults)
    holders = {name: [p for p in range(pp) if pipeline.holds(name, p)] for name in layers}
    if all(len(ranks) == pp for ranks in holders.values()):
        return None
    counts = [0]
    for name, ranks in holders.items():
        if len(ranks) != 1:
            raise kit.OptionError(
                f"The rules put {name} on {len(ranks)} pipeline ranks, and Megatron has each "
                "layer on one. Give every layer a rule with only_on."
            )
        counts += [0] * ((ranks[0] - len(counts) + 1) % pp)
        counts[-1] += 1
    return (*counts, *[0] * (-len(counts) % pp))


def _from_args(args: Mapping[str, Any], layers: int, pp: int) -> Stages:
    if isinstance(text := args.get("pipeline_model_parallel_layout"), str):
        return tuple(stage.count("t") for stage in _expanded(text).split("|"))
    first, last = (args.get(f"decoder_{end}_pipeline_num_layers") for end in ("first", "last"))
    # The embedding and the loss can each take the place of a layer.
    head, tail = (
        bool(args.get(f"account_for_{k}_in_pipeline_split")) for k in ("embedding", "loss")
    )
    ends = {rank: count for rank, count in ((0, first), (pp - 1, last)) if count is not None}
    usual = (layers + head + tail - sum(ends.values())) // max(1, pp - len(ends))
    virtual = args.get("virtual_pipeline_model_parallel_size") or 1
    counts = [ends.get(rank, usual) // virtual for rank in range(pp)] * min(virtual, layers)
    counts[0] -= head
    counts[-1] -= tail
    return tuple(counts)


def _expanded(text: str) -> str:
    """Write out the repeats of a layout such as `Et*3|(tt|)*2,mL`."""
    return _REPEAT.sub(
        lambda match: (_expanded(match[1]) if match[1] else match[2]) * int(match[3]), text
    )


def flags(stages: Stages, pp: int, predictors: int) -> list[str]:
    """The flags beside `--pipeline-model-parallel-size`. `predictors` counts prediction layers."""
    if len(set(stages)) == 1:
        virtual = len(stages) // pp
        return [f"--num-virtual-stages-per-pipeline-rank {virtual}"] if virtual > 1 else []
    middle = "|".join(f"t*{count}" if count else "" for count in stages)
    return [
        f"--pipeline-model-parallel-layout {shlex.quote('E' + middle + 'm' * predictors + 'L')}"
    ]
