"""What a conversion reports of Megatron's settings: a job's flags, and a config that disagrees."""

import shlex
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Config, Note, Row, blocks
from ckptreg_plugins.families.conventions import (
    megatron_args,
    megatron_positions,
    torchtitan_settings,
    variants,
)
from ckptreg_plugins.families.conventions.megatron_args import USUAL, Args

# The flags that are not their arg's name. Those of true args are given to make them false.
_FLAGS = {
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "num_query_groups": "--group-query-attention --num-query-groups",
}
_WITHOUT_FLAG = ("original_max_position_embeddings", "beta_fast", "beta_slow")
_ALWAYS_LISTED = ("moe_router_topk", "rope_type", "rope_scaling_factor", *megatron_args.GROUPS)
_WIDTHS = {
    "gated-mlp": "ffn_hidden_size",
    "mlp": "ffn_hidden_size",
    "experts": "moe_ffn_hidden_size",
    "shared-experts": "moe_shared_expert_intermediate_size",
}
_LAYER_LISTS = {"moe_layers": "moe_layer_freq", "linear_attention_layers": "linear_attention_freq"}
_QKV = {blocks.Q, blocks.K, blocks.V, blocks.OUTPUT_GATE}
_IN_OTHER_FORMS = ("norm_topk_prob", "rope_scaling", "sliding_window")  # than one arg each
_LATENT_EPSILON = 1e-6
_TOP_ONE = (
    "Megatron routes to one expert only with --moe-router-pre-softmax. It then scales that "
    "expert's output by its probability, where this model does not, and so gives other outputs."
)


def job_flags(
    family: kit.Family, checkpoint: Checkpoint, source: str, is_interleaved: bool
) -> Iterator[Note]:
    """List the flags that the Megatron job needs. It would load despite most wrong ones."""
    config = family.measured_config(checkpoint, source)
    rows = list(family.tables[source].rows_of(checkpoint.model))
    with kit.parsing("The model's config", "settings"):
        args, lost = megatron_args.needed(family, config)
        args = megatron_args.effective(args | _form(family, config, rows))
        unstatable = [*(f"{k} {v}" for k, v in lost.items()), *_unstatable(family, config, args)]
    if (biases := _biases({name for row in rows for name in row.weights})) is None:
        unstatable.append("biases in only some modules, unless those are Q, K and V")
    if unstatable:
        raise kit.cannot_express("Megatron's flags", unstatable)
    is_tied = config.get(megatron_args.TIED) or _has_tied_head(family, checkpoint, source)
    args |= {"untie_embeddings_and_output_weights": not is_tied, **(biases or {})}
    args["rotary_interleaved"] = is_interleaved
    if args["add_bias_linear"] and family.has("experts"):
        args["expert_tensor_parallel_size"] = 1

    if args.get("moe_router_topk") == 1 and args.get("moe_router_score_function") != "sigmoid":
        if config.get("norm_topk_prob", True):
            yield Note("warning", _TOP_ONE)
        args["moe_router_pre_softmax"] = True

    unknown = _unknown(family, checkpoint, config)
    if "rope_scaling" in unknown:
        args.pop("rope_type", None)

    fields = _take_fields(args)
    flags = [_flag(key, value) for key, value in args.items() if not _is_usual(key, value)]
    message = f"The Megatron job needs {' '.join(flags)}."
    if fields:
        listed = " ".join(f"{key}={value}" for key, value in fields.items())
        message += f" Its script must set these fields of the config, which have no flag: {listed}."
    if unknown:
        listed = kit.some(unknown, len(unknown))
        message += f" It also needs the model's {listed}, which the source does not tell."
    yield Note("info", message)


def config_conflicts(family: kit.Family, checkpoint: Checkpoint) -> Iterator[Note]:
    """Warn where a given `config.json`, which is copied unchanged, makes another model."""
    saved = kit.side_json(checkpoint, "config.json")
    if "model_type" not in saved or not megatron_args.args_of(checkpoint):
        return
    given = family.config(evolve(checkpoint, extra={}))
    own = family.config(evolve(checkpoint, side_files={}))
    if variants.KEY in own:  # YaRN, whose values only the config has
        own["rope_scaling"] = given.get("rope_scaling")
    sizes = {key: own[key] for key in (blocks.EXPERTS, "num_hidden_layers") if key in own}
    with kit.parsing("config.json", "settings"):
        (ours, _), (theirs, lost) = (
            megatron_args.needed(family, Config(sizes | config)) for config in (own, given)
        )
        ours, theirs = (USUAL | megatron_args.effective(args) for args in (ours, theirs))
    names = megatron_args.equivalents(family) | {"moe_router_pre_softmax": "norm_topk_prob"}
    # Numbers that the file has under the blocks' own names are compared for every convention.
    differing = [k for k in ours if theirs.get(k, ours[k]) != ours[k] and names.get(k) not in saved]
    if listed := [
        *(f"{key} {theirs[key]} for the source's {ours[key]}" for key in differing),
        *(f"{key} {value}, which Megatron lacks" for key, value in lost.items()),
    ]:
        keys = [family.synonyms.get(names[key], names[key]) for key in differing if key in names]
        hint = f" See its {kit.some(keys)}." if keys else ""
        message = (
            f"config.json describes another model than Megatron's args: {kit.some(listed, 10)}."
            f"{hint} transformers will follow config.json, and give other outputs."
        )
        yield Note("warning", message)


def latent_epsilon(family: kit.Family, checkpoint: Checkpoint) -> Iterator[Note]:
    epsilon = family.has("latent-attention") and family.config(checkpoint).get("rms_norm_eps")
    if epsilon and epsilon != _LATENT_EPSILON:
        message = (
            f"The norms inside latent attention have an epsilon of {epsilon} in Megatron, and "
            f"always {_LATENT_EPSILON} in transformers."
        )
        yield Note("info", message)


def _form(family: kit.Family, config: Config, rows: list[Row]) -> Args:
    """The args that follow from the model's shapes and names."""
    weights = [name for row in rows for name in row.weights]
    args: Args = {"vocab_size": config.get(blocks.VOCABULARY)}
    for block in family.parts:
        if block.kind in _WIDTHS and block.weights[0].name in weights:
            args[_WIDTHS[block.kind]] = config.known(block.weights[0].shape[0])
    for setting, key in _LAYER_LISTS.items():
        if config.get(setting) is not None:
            args[key] = [int(layer in config[setting]) for layer in config.layers]
    if all(args.get("moe_layer_freq", ())):  # a list, even of ones, would unstack the job's keys
        args.pop("moe_layer_freq", None)
    if family.has("qk-norms"):
        args["qk_layernorm"] = f"{blocks.ATTENTION}.q_norm.weight" in weights
    args["moe_shared_expert_gate"] = f"{blocks.MLP}.shared_expert_gate.weight" in weights
    args["mtp_num_layers"] = weights.count(f"{blocks.LAYER}.enorm.weight") or None
    return args


def _biases(weights: set[str]) -> Args | None:
    """Megatron has a bias in every linear module, in Q, K and V, or in none."""
    modules = {name.removesuffix(".weight") for name in weights if name.endswith(".weight")}
    linear = {module for module in modules if "_proj" in module or module == blocks.ROUTER}
    biased = {module for module in linear if f"{module}.bias" in weights}
    if biased and biased == linear:
        return {"add_bias_linear": True}
    if biased in (set(), linear & _QKV):
        return {"add_bias_linear": False, "add_qkv_bias": bool(biased)}
    return None


def _has_tied_head(family: kit.Family, checkpoint: Checkpoint, source: str) -> bool:
    head = family.tables[source].by_weight[f"{blocks.HEAD}.weight"].name
    return head in {*checkpoint.aliases, *checkpoint.aliases.values()}


def _unstatable(family: kit.Family, config: Config, args: Args) -> Iterator[str]:
    neutral = {"partial_rotary_factor": 1, "hidden_act": "silu"}  # the args have these
    yield from variants.only_in_transformers(Config(config | neutral))
    if args.get("rotary_base", 0) % 1:
        yield f"rope_theta {args['rotary_base']}"
    # YaRN has flags only under latent attention. A family that always has it needs a script.
    if args.get("position_embedding_type") == "yarn" and "rope_scaling" not in family.defaults:
        yield f"rope_scaling {config['rope_scaling']}"


def _take_fields(args: Args) -> Args:
    """Remove the args that have no flag, and return them as fields of `TransformerConfig`."""
    if args.get("position_embedding_type") == "yarn":
        args["position_embedding_type"] = "rope"
        yarn = {f"yarn_{key}": args.pop(key) for key in megatron_positions.YARN}
        return {"position_embedding_type": "yarn", **yarn}
    taken = {key: args.pop(key) for key in _WITHOUT_FLAG if key in args}
    return {key: value for key, value in taken.items() if value != USUAL[key]}


def _unknown(family: kit.Family, checkpoint: Checkpoint, config: Config) -> list[str]:
    """The settings that flags state, that change this model's outputs, and that nothing tells."""
    wanted = {key for block in family.parts for key in block.settings} | {*family.defaults}
    if torchtitan_settings.lacks_scaling(family, checkpoint, config):
        wanted.add("rope_scaling")
    stated = [*megatron_args.equivalents(family).values(), *_IN_OTHER_FORMS]
    return [key for key in stated if key in wanted and key not in config and key != "use_qk_norm"]


def _is_usual(key: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value is USUAL.get(key, key == "add_bias_linear")
    return value is None or (key not in _ALWAYS_LISTED and value == USUAL.get(key))


def _flag(key: str, value: Any) -> str:
    flag = _FLAGS.get(key, f"--{key.replace('_', '-')}")
    if isinstance(value, bool):
        return flag
    if isinstance(value, list | tuple):
        text = ",".join(map(str, value))
        return f"{flag} {shlex.quote(f'[{text}]') if isinstance(value, list) else text}"
    return f"{flag} {value:.15g}" if isinstance(value, float) else f"{flag} {value}"
