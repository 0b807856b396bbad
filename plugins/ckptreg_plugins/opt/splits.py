"""How tensor parallelism cuts OPT. One table serves both naming conventions."""

from ckptreg.toolkit import Rule, Split


def rules(heads: int | None) -> list[Rule]:
    rows, columns = Split(0), Split(1)
    table = {
        "*decoder.embed_tokens.weight": rows,
        "decoder.output_projection.weight": rows,
        "lm_head.weight": rows,
        # The sections are K, V and Q, in that order.
        "*.self_attn.qkv_proj.*": Split(0, (1, 1, 1), heads),
        "*.self_attn.[qkv]_proj.*": Split(0, heads=heads),
        "*.self_attn.out_proj.weight": Split(1, heads=heads),
        "*.self_attn.out_proj.bias": None,
        "*.fc1.*": rows,
        "*.activation_fn.gate.*": rows,
        "*.ffn_layernorm.*": rows,
        "*.fc2.weight": columns,
        "*.fc2.bias": None,
        "*.self_attn_layer_norm.*": None,
        "*.final_layer_norm.*": None,
        "decoder.layer_norm.*": None,
        "*decoder.embed_positions.*": None,
        "*decoder.project_in*": None,
        "*decoder.project_out*": None,
        "decoder.version": None,
    }
    return [Rule(glob, {"tp": split}) for glob, split in table.items()]
