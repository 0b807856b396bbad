"""Blocks: the pieces of which model families are made. docs/how-to/adding-a-family.md lists them.

A weight has the same name in every family, which is the one that transformers gives it in Llama or
in the first family to have it. Families and conventions both say how they store these weights.
"""

from collections.abc import Sequence

from attrs import evolve, frozen

from ckptreg.models.tables import Weight

HEADS, KV_HEADS, EXPERTS = "num_attention_heads", "num_key_value_heads", "num_local_experts"
HIDDEN, VOCABULARY = "hidden_size", "vocab_size"

EMBEDDING, POSITIONS = "model.embed_tokens", "model.embed_positions"
FINAL_NORM, HEAD = "model.norm", "lm_head"
LAYER = "model.layers.{layer}"
ATTENTION, LINEAR_ATTENTION = f"{LAYER}.self_attn", f"{LAYER}.linear_attn"
Q, K, V, OUT = (f"{ATTENTION}.{letter}_proj" for letter in "qkvo")
OUTPUT_GATE = f"{ATTENTION}.gate_proj"
MLP = f"{LAYER}.mlp"
ROUTER, EXPERT, SHARED = f"{MLP}.gate", f"{MLP}.experts.{{expert}}", f"{MLP}.shared_experts"
NORMS = {
    "attention-norm": f"{LAYER}.input_layernorm",
    "mlp-norm": f"{LAYER}.post_attention_layernorm",
    "attention-output-norm": f"{LAYER}.attention_output_layernorm",
    "mlp-output-norm": f"{LAYER}.post_feedforward_layernorm",
    "final-norm": FINAL_NORM,
}

_QUERIES, _KEYS = f"{HEADS}*head_dim", f"{KV_HEADS}*head_dim"


@frozen
class Block:
    """A piece of a model. One with no weights states a way of computing, as rotary positions do."""

    kind: str
    """The key of its rows in a convention. A convention without that key cannot run the block."""
    weights: Sequence[Weight] = ()
    settings: Sequence[str] = ()
    """The settings that change its outputs, and that no shape shows."""

    def only_in(self, layers: str) -> "Block":
        """The block, in the layers that the setting `layers` lists."""
        return evolve(self, weights=[evolve(weight, only_in=layers) for weight in self.weights])

    def not_in(self, layers: str) -> "Block":
        """The block, in the layers that the setting `layers` does not list."""
        return evolve(self, weights=[evolve(weight, not_in=layers) for weight in self.weights])

    def optional(self) -> "Block":
        """The block, for a family in which only some models have it."""
        return evolve(self, weights=[evolve(weight, optional=True) for weight in self.weights])

    def without_biases(self) -> "Block":
        return evolve(self, weights=[w for w in self.weights if not w.name.endswith(".bias")])


def linear(
    name: str, rows: str, columns: str, tp: int | None, heads: str | None = None
) -> list[Weight]:
    """A linear module's weight and its optional bias. `tp` is the dim that tensor ranks cut."""
    return [
        Weight(f"{name}.weight", (rows, columns), tp=tp, heads=heads),
        Weight(f"{name}.bias", (rows,), tp=0 if tp == 0 else None, heads=heads, optional=True),
    ]


def decoder(
    *layer: Block, norms: Sequence[str] = ("attention-norm", "mlp-norm")
) -> Sequence[Block]:
    """A model like Llama: rotary positions, RMSNorms, and these blocks in its layers."""
    return [embedding(), rotary(), *layer, *map(norm, [*norms, "final-norm"]), head()]


def sparse(*mixture: Block, dense_width: str = "intermediate_size") -> Sequence[Block]:
    """A mixture of experts in the layers that `moe_layers` lists, and a gated MLP in the others."""
    return [
        mlp(dense_width).not_in("moe_layers"),
        *(block.only_in("moe_layers") for block in mixture),
    ]


def embedding() -> Block:
    return Block("embedding", [Weight(f"{EMBEDDING}.weight", (VOCABULARY, HIDDEN), tp=0)])


def positions() -> Block:
    """Learned absolute positions."""
    return Block("positions", [Weight(f"{POSITIONS}.weight", ("max_position_embeddings", HIDDEN))])


def rotary() -> Block:
    """Rotary positions. Of the `d` rows that a head rotates, row `j` is paired with `j + d/2`."""
    return Block("rotary", settings=["rope_theta"])


def head() -> Block:
    return Block("head", [Weight(f"{HEAD}.weight", (VOCABULARY, HIDDEN), tp=0)])


def norm(kind: str, bias: bool = False) -> Block:
    """One of `NORMS`. With a bias it is a LayerNorm, and otherwise an RMSNorm."""
    names = [f"{NORMS[kind]}.{leaf}" for leaf in (("weight", "bias") if bias else ("weight",))]
    return Block(kind, [Weight(name, (HIDDEN,)) for name in names], ["rms_norm_eps"])


def attention(gated: bool = False) -> Block:
    """Grouped-query attention. If `gated`, a projection like the queries' gates its output."""
    weights = [
        *linear(Q, _QUERIES, HIDDEN, 0, HEADS),
        *(linear(OUTPUT_GATE, _QUERIES, HIDDEN, 0, HEADS) if gated else ()),
        *linear(K, _KEYS, HIDDEN, 0, KV_HEADS),
        *linear(V, _KEYS, HIDDEN, 0, KV_HEADS),
        *linear(OUT, HIDDEN, _QUERIES, 1, HEADS),
    ]
    return Block("gated-attention" if gated else "attention", weights, [HEADS, KV_HEADS])


def qk_norms(per_head: bool = True) -> Block:
    """RMSNorms of the queries and the keys: one for all heads alike, or one across the heads."""
    widths = {"q": "head_dim", "k": "head_dim"} if per_head else {"q": _QUERIES, "k": _KEYS}
    weights = [Weight(f"{ATTENTION}.{k}_norm.weight", (width,)) for k, width in widths.items()]
    return Block("qk-norms" if per_head else "wide-qk-norms", weights)


def sinks() -> Block:
    """A learned logit for each head, which joins the softmax."""
    return Block("sinks", [Weight(f"{ATTENTION}.sinks", (HEADS,), tp=0, heads=HEADS)])


def latent_attention() -> Block:
    """Multi-head latent attention. The queries have one projection, or a low-rank pair."""
    queries = f"{HEADS}*qk_nope_head_dim+{HEADS}*qk_rope_head_dim"
    keys_and_values = f"{HEADS}*qk_nope_head_dim+{HEADS}*v_head_dim"
    either = [
        Weight(f"{Q}.weight", (queries, HIDDEN), tp=0, heads=HEADS),
        *linear(f"{ATTENTION}.q_a_proj", "q_lora_rank", HIDDEN, None),
        Weight(f"{ATTENTION}.q_a_layernorm.weight", ("q_lora_rank",)),
        Weight(f"{ATTENTION}.q_b_proj.weight", (queries, "q_lora_rank"), tp=0, heads=HEADS),
    ]
    weights = [
        *(evolve(weight, optional=True) for weight in either),
        *linear(f"{ATTENTION}.kv_a_proj_with_mqa", "kv_lora_rank+qk_rope_head_dim", HIDDEN, None),
        Weight(f"{ATTENTION}.kv_a_layernorm.weight", ("kv_lora_rank",)),
        Weight(
            f"{ATTENTION}.kv_b_proj.weight", (keys_and_values, "kv_lora_rank"), tp=0, heads=HEADS
        ),
        *linear(OUT, HIDDEN, f"{HEADS}*v_head_dim", 1, HEADS),
    ]
    return Block("latent-attention", weights, [HEADS])


def delta_net() -> Block:
    """Gated DeltaNet, a linear attention whose queries, keys and values pass a convolution."""
    key_heads, value_heads = "linear_num_key_heads", "linear_num_value_heads"
    keys = f"{key_heads}*linear_key_head_dim", key_heads
    values = f"{value_heads}*linear_value_head_dim", value_heads
    widths = {"q": keys, "k": keys, "v": values}
    inputs = {**widths, "z": values, **dict.fromkeys("ba", (value_heads, value_heads))}

    def cut(name: str, heads: str, *shape: str | int) -> Weight:
        return Weight(f"{LINEAR_ATTENTION}.{name}", shape, tp=0, heads=heads)

    weights = [
        *(cut(name, value_heads, value_heads) for name in ("dt_bias", "A_log")),
        *(
            cut(f"conv_{k}.weight", h, n, 1, "linear_conv_kernel_dim")
            for k, (n, h) in widths.items()
        ),
        Weight(f"{LINEAR_ATTENTION}.norm.weight", ("linear_value_head_dim",)),
        Weight(f"{LINEAR_ATTENTION}.out_proj.weight", (HIDDEN, values[0]), tp=1, heads=value_heads),
        *(cut(f"in_proj_{k}.weight", h, n, HIDDEN) for k, (n, h) in inputs.items()),
    ]
    return Block("delta-net", weights, [key_heads])


def mlp(width: str = "intermediate_size", gated: bool = True) -> Block:
    return Block("gated-mlp" if gated else "mlp", _projections(MLP, width, gated))


def router(bias: bool = False) -> Block:
    """The scores of the experts. A `bias` is added to the logits, and is trained."""
    weights = linear(ROUTER, EXPERTS, HIDDEN, None)[: 1 + bias]
    return Block("router", weights, ["num_experts_per_tok"])


def expert_bias() -> Block:
    """The buffer that balances the load: it changes which experts are chosen, not their weights."""
    return Block("expert-bias", [Weight(f"{ROUTER}.e_score_correction_bias", (EXPERTS,))])


def experts(width: str = "moe_intermediate_size", bias: bool = False) -> Block:
    block = Block(
        "experts", [evolve(weight, optional=False) for weight in _projections(EXPERT, width)]
    )
    return block if bias else block.without_biases()


def shared_experts(width: str, gated: bool = False) -> Block:
    """A gated MLP that every token passes. If `gated`, a sigmoid also scales its output."""
    gate = [Weight(f"{MLP}.shared_expert_gate.weight", (1, HIDDEN))] if gated else []
    return Block("shared-experts", [*_projections(SHARED, width), *gate]).without_biases()


def multi_token_prediction() -> Block:
    """What a prediction layer has besides a layer's blocks. Such layers follow the model's last."""
    copies = {"embed_tokens": EMBEDDING, "shared_head.head": HEAD}
    weights = [
        *(Weight(f"{LAYER}.{name}.weight", (HIDDEN,)) for name in ("enorm", "hnorm")),
        Weight(f"{LAYER}.eh_proj.weight", (HIDDEN, f"2*{HIDDEN}"), tp=0),
        Weight(f"{LAYER}.shared_head.norm.weight", (HIDDEN,)),
        *(
            Weight(f"{LAYER}.{name}.weight", (VOCABULARY, HIDDEN), tp=0, copy_of=f"{of}.weight")
            for name, of in copies.items()
        ),
    ]
    return Block("multi-token-prediction", weights).only_in("mtp_layers").optional()


def gate_and_up(module: str) -> list[str]:
    """The two projections that trainers fuse, as patterns for a `Row`."""
    return [f"{module}.gate_proj.*", f"{module}.up_proj.*"]


def _projections(module: str, width: str, gated: bool = True) -> list[Weight]:
    return [
        *(linear(f"{module}.gate_proj", width, HIDDEN, 0) if gated else ()),
        *linear(f"{module}.up_proj", width, HIDDEN, 0),
        *linear(f"{module}.down_proj", HIDDEN, width, 1),
    ]
