"""Megatron-Core's GPT model on CPU ranks, built from the flags that a conversion's report lists.

    line = flags_of(ckptreg.convert("smollm2", "out", dst_fmt="megatron"))
    logits = run_ranks(logits_of, 1, line, "out", tokens)[0]

A `Trainer` lives inside a rank of `run_ranks`. It reads its flags as Megatron-LM's `arguments.py`
and `gpt_builders.py` do, which are not in the wheel.
"""

import ast
import copy
import dataclasses
import functools
import re
import shlex
from argparse import Namespace
from contextlib import suppress

import torch
import torch.distributed as dist
from torch.nn import functional

from tests.support.megatron_jobs import Job, Running, run_on_cpu

# Where Megatron-LM's parser has another default than `TransformerConfig`, or a flag of its own.
_DEFAULTS = {
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "rotary_seq_len_interpolation_factor": None,
    "rope_type": None,
    "rotary_scaling_factor": 1.0,
    "q_lora_rank": None,
    "num_experts": None,
    "vocab_size": None,
    "max_position_embeddings": None,
    "group_query_attention": False,
    "swiglu": False,
    "quick_geglu": False,
    "squared_relu": False,
    "bias_gelu_fusion": True,
    "normalization": "LayerNorm",
    "multi_latent_attention": False,
    "untie_embeddings_and_output_weights": False,
}
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
}
_NEGATED = {"disable_bias_linear": "add_bias_linear", "no_bias_gelu_fusion": "bias_gelu_fusion"}


def flags_of(report):
    """The sentences of a report that say what the Megatron job needs."""
    (message,) = (n.message for n in report.notes if n.message.startswith("The Megatron job needs"))
    return message


def parsed(line):
    """The args of a job that follows `line`, and the fields that its script sets by itself."""
    from megatron.core.transformer import MLATransformerConfig

    flags, *sentences = re.split(r"\. (?=[A-Z])", line.removesuffix("."))
    known = dataclasses.fields(MLATransformerConfig)
    simple = bool | int | float | str | None
    args = {f.name: f.default for f in known if isinstance(f.default, simple)} | _DEFAULTS
    for name in ("original_max_position_embeddings", "beta_fast", "beta_slow", "num_moe_experts"):
        del args[name]
    for flag in flags.split(" --")[1:]:
        name, *value = shlex.split(flag)
        name = name.replace("-", "_")
        key = (_RENAMED | _NEGATED).get(name, name)
        assert key in args, f"Megatron has no flag --{flag}"
        args[key] = _value(value[0]) if value else name not in _NEGATED
    args["kv_channels"] = args["kv_channels"] or args["hidden_size"] // args["num_attention_heads"]
    return args, {k: _value(v) for k, v in re.findall(r"(\w+)=(\S+)", " ".join(sentences))}


def _value(text):
    with suppress(ValueError):
        return ast.literal_eval(text)
    return text


class _CenteredNorm(torch.nn.RMSNorm):
    """Stands in for Transformer Engine's norm with `zero_centered_gamma`."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)

    def forward(self, x):
        return functional.rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)


@functools.cache
def run_blocks_on_cpu():
    """Stand in for what Transformer Engine, FLA and grouped_gemm would give."""
    run_on_cpu()
    from megatron.core.ssm import gated_delta_net
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import grouped_gemm_util, moe_utils

    moe_utils.te_general_gemm = None
    multi_latent_attention.TELinear = type("Absent", (), {})
    grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None
    grouped_gemm_util.ops = Namespace(
        gmm=lambda x, weights, counts, trans_b: torch.cat(
            [part @ weight for part, weight in zip(x.split(counts.tolist()), weights, strict=True)]
        )
    )
    gated_delta_net.HAVE_FLA = True
    gated_delta_net.l2norm = lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    gated_delta_net.chunk_gated_delta_rule = gated_delta_net.torch_chunk_gated_delta_rule
    attention = DotProductAttention.__init__

    def with_value_size(self, *args, k_channels=0, v_channels=0, **options):
        attention(self, *args, **options)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = with_value_size


def _config(args, fields, dtype):
    from megatron.core.activations import squared_relu
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    kind = MLATransformerConfig if args["multi_latent_attention"] else TransformerConfig
    given = {f.name: args[f.name] for f in dataclasses.fields(kind) if f.name in args}
    activations = {
        "swiglu": functional.silu,
        "quick_geglu": quick_gelu,
        "squared_relu": squared_relu,
    }
    chosen = [function for flag, function in activations.items() if args[flag]]
    given |= {
        "num_moe_experts": args["num_experts"],
        "num_query_groups": args["num_query_groups"] if args["group_query_attention"] else None,
        "activation_func": chosen[0] if chosen else functional.gelu,
        "gated_linear_unit": args["swiglu"] or args["quick_geglu"],
        "bias_activation_fusion": args["bias_gelu_fusion"] and not chosen,
        "use_cpu_initialization": True,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
    }
    config = kind(**{k: v for k, v in given.items() if (k, v) != ("rope_type", None)})
    vars(config).update(fields)
    return config


def _layers(config, qk_l2_norm):
    """The local layer spec, with DeltaNets and zero-centred norms where the config has them."""
    from megatron.core.models.gpt.gpt_layer_specs import (
        get_gpt_layer_local_spec,
    )
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    kinds = config.moe_layer_freq
    kinds = kinds if isinstance(kinds, list) else [1] * config.num_layers
    layers = [
        get_gpt_layer_local_spec(
            config.num_moe_experts if has_experts else None,
            config.moe_grouped_gemm,
            config.qk_layernorm,
            config.multi_latent_attention,
            normalization=config.normalization,
            qk_l2_norm=qk_l2_norm,
        )
        for has_experts in kinds
    ]
    norm = layers[0].submodules.input_layernorm
    if config.layernorm_zero_centered_gamma:
        norm = _CenteredNorm
        for parts in (layer.submodules for layer in layers):
            parts.input_layernorm = parts.pre_mlp_layernorm = norm
            parts.self_attention.submodules.q_layernorm = norm
            parts.self_attention.submodules.k_layernorm = norm
    for layer, is_linear in zip(layers, config.linear_attention_freq or (), strict=False):
        if is_linear:
            parts = GatedDeltaNetSubmodules(ColumnParallelLinear, norm, RowParallelLinear)
            layer.submodules.self_attention = ModuleSpec(GatedDeltaNet, submodules=parts)
            keys = layer.submodules.sharded_state_dict_keys_map
            keys["input_layernorm."] = "self_attention.in_proj.layer_norm_"
    return TransformerBlockSubmodules(layers, layer_norm=norm)


def adapt_experts(model):
    """Let experts run that Megatron has only on a GPU. No value changes."""
    for name, module in model.named_modules():
        if hasattr(module, "weight1"):  # grouped_gemm's kernel is for bf16, and ours is not
            module.config = copy.copy(module.config)
            module.config.bf16 = True
        elif ".local_experts." in name and name.endswith("linear_fc2"):
            # The bias is added in place, which autograd forbids for the result of the reduction.
            module.register_forward_hook(lambda _, inputs, out: (out[0].clone(), out[1]))


class Trainer(Running):
    """One rank of a job. `optimizer` is None, "plain" or "distributed"; `changes` are more args."""

    def __init__(self, line, tp=1, optimizer=None, dtype=torch.float32, **changes):
        run_blocks_on_cpu()
        from megatron.core import parallel_state as mpu
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

        if not mpu.is_initialized() or mpu.get_tensor_model_parallel_world_size() != tp:
            mpu.destroy_model_parallel()
            mpu.initialize_model_parallel(tp)
        args, fields = parsed(line)
        args |= {"tensor_model_parallel_size": tp, "transformer_impl": "local"}
        args |= {
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "moe_router_load_balancing_type": "none",
            **changes,
        }
        self.args, self.mpu = args | fields, mpu
        self.config = config = _config(args, fields, dtype)
        padded = args["vocab_size"] + -args["vocab_size"] % (16 * tp)
        is_tied = not args["untie_embeddings_and_output_weights"]
        self.job = Job({}, padded, is_tied, tp=tp, dtype=dtype, optimizer=optimizer)
        layers = _layers(config, args["qk_l2_norm"])
        predictors = config.mtp_num_layers and get_gpt_mtp_block_spec(config, layers, False)
        self.model = GPTModel(
            config,
            layers,
            padded,
            args["max_position_embeddings"],
            share_embeddings_and_output_weights=is_tied,
            position_embedding_type=args["position_embedding_type"],
            rotary_percent=args["rotary_percent"],
            rotary_base=args["rotary_base"],
            rope_scaling=args["use_rope_scaling"],
            rope_scaling_factor=args["rope_scaling_factor"],
            seq_len_interpolation_factor=args["rotary_seq_len_interpolation_factor"],
            mtp_block_spec=predictors,
        )
        for parameter in self.model.parameters():
            parameter.data = parameter.data.to(dtype)
        adapt_experts(self.model)
        self.optimizer = optimizer and self._stepped_optimizer()

    def _args(self):
        return Namespace(**self.args)

    def forward(self, tokens):
        length = tokens.shape[1]
        positions = torch.arange(length).expand_as(tokens)
        # Without a mask, the softmax makes a causal one with the layer's window.
        logits = self.model(tokens, positions, None, runtime_gather_output=True)
        return logits[..., : self.args["vocab_size"]]

    def logits(self, tokens):
        with torch.no_grad():
            return self.forward(tokens).clone()

    def step(self, tokens):
        """One step on the mean loss of each next token, as transformers computes it."""
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        logits = self.forward(tokens)[:, :-1].float()
        functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        self.ddp.finish_grad_sync()
        self.optimizer.step()


def logits_of(line, folder, tokens, save_to=None):
    """For `run_ranks`: load a checkpoint with tp over all ranks, and perhaps save it again."""
    trainer = Trainer(line, tp=dist.get_world_size())
    trainer.load(folder)
    if save_to:
        trainer.save(save_to)
    return trainer.logits(tokens)
