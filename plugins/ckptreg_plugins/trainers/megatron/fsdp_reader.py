"""Reading `fsdp_dtensor`, the plain DCP that a job with `--use-megatron-fsdp` saves.

model.module.NAME                            the fp32 main weights, under the modules' own names
optimizer.state.module.[...]NAME.SLOT        the moments
optimizer.param_to_group_meta.[...]NAME.KEY  each parameter's copy of its group
args, iteration, opt_param_scheduler.KEY, rng_state.(PP, TP).[...]

Under `--swiglu`, a `linear_fc1` is two tensors: `_w` is its gate rows and `_v` its up rows.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Location, Tensor
from ckptreg_plugins.trainers.megatron import common, fused, groups, names, random_states
from ckptreg_plugins.trainers.megatron.legacy_ranks import EXPERT, ROUTER
from ckptreg_plugins.trainers.megatron.matching import State, UnnamedError
from ckptreg_plugins.trainers.megatron.options import FSDP_DETAIL, ReadOptions

GROUPS = "param_to_group_meta"

_KEY = re.compile(r"(?:module\.)*(.*?)(?:(?<=\.linear_fc1\.)((?:weight|bias)\d*)(_[wv]))?", re.S)
_GROUPED = re.compile(r".*\.experts\.linear_fc1\.weight\d.*")
_RANK_BY_RANK = re.compile(r".*\.(experts\.weight[12]|self_attention\.(in_proj|conv1d)\.weight)")
_SLOTS = {"master_param": "master"}

Halves = dict[str, dict[str, Any]]
"""For each name, its value under the suffix `""`, or its two halves under `_w` and `_v`."""


def read(save: Location, options: ReadOptions) -> Checkpoint:
    contents = kit.load_dcp(save)
    tree = _nested(contents)
    common.check_version(tree, save)
    args, record = kit.settings_of(tree.get("args")), tree.get(common.RECORD, {})
    saved = _by_name(tree["model"])
    _refuse_mixed_ranks(save, saved, args)

    # The shapes and the rules for `linear_fc1` do not depend on the order of its rows.
    unordered = {
        name: Tensor.concat(list(halves.values()))
        for name, halves in saved.items()
        if all(isinstance(half, Tensor) for half in halves.values())
        if not name.endswith(names.EXTRA_STATE)
    }
    rules = [*options.rules, *names.split_rules(unordered, args)]
    sizes = record.get("sizes") or _tensor_parallel_sizes(args)
    layouts = [Layout({"tp": size}, rules) for size in sizes]

    def whole(name: str, halves: Mapping[str, Tensor]) -> Tensor:
        if halves.keys() == {"_w", "_v"} and halves["_w"].shape != unordered[name].shape:
            return Tensor.concat([halves["_w"], halves["_v"]])
        if halves.keys() in ({"_w"}, {"_v"}):
            raise kit.DamagedError(f"{save} has only one half of {name}.")
        # Megatron halves only the weight and the moments. Each half has all of any other slot.
        return _in_row_order(name, next(iter(halves.values())), layouts[".experts." in name])

    stored = {name: whole(name, saved[name]) for name in unordered}
    parts = (fused.parts_of(name, tensor, stored) for name, tensor in stored.items())
    model = names.in_module_order({name: t for each in parts for name, t in each.items()})
    _require_all_experts(save, model)
    module_state = {name: saved[name].get("") for name in saved if name not in stored}
    hidden = {*common.STRUCTURE, *record.get("added", ())}
    extra = {key: value for key, value in tree.items() if key not in hidden}
    if states := extra.get(random_states.KEY):
        extra[random_states.KEY] = random_states.sharded(
            1, len(states), args, lambda _, rank: states[f"(0, {rank % len(states)})"]
        )
    envelope = common.SourceDetails(True, {}).envelope(args)
    spec = {
        "swiglu": any("_w" in halves for halves in saved.values()),
        "grouped_experts": any(map(_GROUPED.fullmatch, tree["model"])),
        "transformer_impl": "transformer_engine"
        if any(".layer_norm_" in key for key in tree["model"])
        else "local",
    }
    ep = record.get("ep") or args.get(names.EP_ARG) or 1
    axes = {"ep": ep, "tp": sizes[0]} if ep > 1 else {"tp": sizes[0]}
    layout = Layout(axes, [*options.rules, *names.split_rules(model, args)])
    checkpoint = Checkpoint(
        model,
        extra={**extra, **record.get("extra", {})},
        aliases=record.get("aliases", {}),
        module_state={**module_state, **record.get("module_state", {})},
        layout=layout,
        envelope=evolve(envelope, details={**envelope.details, FSDP_DETAIL: spec}),
        notes=(*contents.notes, *common.unused_schema(options, False)),
    )
    if not options.optimizer or not tree.get("optimizer"):
        return checkpoint

    def read_optimizer() -> common.OptimizerResult:
        state: State = defaultdict(dict)
        for name, halves in _by_name(tree["optimizer"].get("state", {})).items():
            if name not in stored:
                raise UnnamedError(f"it has {name}, which the model lacks")
            for slot, value in next(iter(halves.values())).items():
                if isinstance(value, Tensor) and value.ndim:
                    value = whole(name, {half: slots[slot] for half, slots in halves.items()})
                    _require_plain(name, slot, value, stored[name])
                state[name][_SLOTS.get(slot, slot)] = value
        listed, group_of = _groups(tree["optimizer"].get(GROUPS, {}), stored)
        state = fused.state_in_parts(state, stored)
        state |= {name: {} for name in record.get("stateless", ())}
        known = group_of if state.keys() <= group_of.keys() else None
        optimizer, notes = groups.named_optimizer(state, model, {"param_groups": listed}, known)
        if "param_groups" in record:
            optimizer = evolve(optimizer, param_groups=record["param_groups"])
        others = tree["optimizer"].keys() - {"state", GROUPS}
        notes += kit.unread_entries(sorted(others), f"the optimizer in {save}", "optimizer")
        return evolve(optimizer, extra=record.get("optimizer", {})), notes, ()

    return common.with_optimizer(checkpoint, save, read_optimizer)


def _nested(contents: kit.DcpContents) -> dict[str, Any]:
    """The state dict that was saved. An integer in a path is an index into a list."""
    tree: dict[Any, Any] = {}
    paths = contents.paths or {}
    for key in filter(contents.entries.__contains__, {**paths, **contents.entries}):
        *parents, last = paths.get(key, (key,))
        node = tree
        for step in parents:
            node = node.setdefault(step, {})
        node[last] = contents.entries[key]
    values = set(map(id, contents.entries.values()))

    def with_lists(node: Any) -> Any:
        if id(node) in values:
            return node
        if node.keys() == set(range(len(node))):
            return [with_lists(node[index]) for index in range(len(node))]
        return {key: with_lists(child) for key, child in node.items()}

    return {key: with_lists(node) for key, node in tree.items()}


def _by_name(saved: Mapping[str, Any]) -> Halves:
    found: Halves = defaultdict(dict)
    for key, value in saved.items():
        match = _KEY.fullmatch(key)
        assert match
        found[names.local_name(match[1] + (match[2] or ""))][match[3] or ""] = value
    return dict(found)


def _tensor_parallel_sizes(args: Mapping[str, Any]) -> tuple[int, int]:
    """That of the dense parameters, and the experts'."""
    tp = args.get(names.SIZE_ARGS["tp"]) or 1
    return tp, args.get("expert_tensor_parallel_size") or tp


def _in_row_order(name: str, tensor: Tensor, tp: Layout) -> Tensor:
    """Reorder a `linear_fc1` that has the first rank's gate and up rows, and then the next's."""
    if tp.world_size == 1 or ".linear_fc1." not in name:
        return tensor
    spans = (kit.chunk(tensor.shape[0], tp.world_size, rank) for rank in range(tp.world_size))
    return tp.join(name, [tensor.narrow(0, *span) for span in spans])


def _refuse_mixed_ranks(save: Location, saved: Halves, args: Mapping[str, Any]) -> None:
    """Refuse saves in which different ranks' tensors went under one key."""
    if (args.get(names.SIZE_ARGS["pp"]) or 1) > 1:
        layers = {int(m[2]) for m in map(names.LAYER.fullmatch, saved) if m}
        if len(layers) < args.get("num_layers", 0):
            raise kit.DamagedError(
                f"{save} has {len(layers)} of the model's {args['num_layers']} layers. In this "
                "format each pipeline stage numbers its layers from 0, and they replace each other."
            )
    tp, etp = _tensor_parallel_sizes(args)
    for name in filter(_RANK_BY_RANK.fullmatch, saved):
        ep = args.get("expert_model_parallel_size") or 1
        if (etp * ep if ".experts." in name else tp) > 1:
            raise kit.UnsupportedError(
                f"{save} has {name} from several model-parallel ranks, in an order that "
                "fsdp_dtensor does not define. Save the model with --ckpt-format torch_dist."
            )


def _require_all_experts(save: Location, model: Mapping[str, Tensor]) -> None:
    counts = Counter((m[1], m[3]) for m in map(EXPERT.fullmatch, model) if m)
    for (mlp, leaf), count in counts.items():
        if mlp + ROUTER in model and count != (wanted := model[mlp + ROUTER].shape[0]):
            raise kit.DamagedError(f"{save} has the {leaf} of {count} of {mlp}'s {wanted} experts.")


def _require_plain(name: str, slot: str, value: Tensor, weight: Tensor) -> None:
    if value.shape != weight.shape:
        raise UnnamedError(f"the {slot} of {name} has not its shape")
    if value.dtype.name == "float16" or value.dtype.itemsize == 1:
        raise UnnamedError(
            f"the {slot} of {name} is {value.dtype}, and Transformer Engine's scale for it is not "
            "saved in this format"
        )


def _groups(
    saved: Mapping[str, Any], stored: Mapping[str, Tensor]
) -> tuple[list[groups.Group], dict[str, int]]:
    """The distinct groups in the order of their first parameters, and each parameter's index."""
    listed: list[groups.Group] = []
    group_of: dict[str, int] = {}
    copies = _by_name(saved)
    for name in filter(copies.__contains__, names.in_module_order(stored)):
        group = dict(sorted(copies[name][""].items()))
        index = next((i for i, g in enumerate(listed) if kit.trees.same(g, group)), len(listed))
        listed[index : index + 1] = [group]
        group_of |= dict.fromkeys(fused.parts_of(name, stored[name], stored), index)
    return listed, group_of
