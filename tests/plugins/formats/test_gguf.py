"""GGUF against the `gguf` package, and what is refused. tests/interop has llama.cpp's verdict."""

import json
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from attrs import evolve

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.errors import DamagedError, OptionError, UnsupportedError
from ckptreg.registry import registry
from tests.support import tokenizers

SIZES = {"vocab_size": tokenizers.ROWS, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
SIZES |= {"max_position_embeddings": 64}
GEMMA = {"query_pre_attn_scalar": 8}
OWN = {
    "qwen3_moe": {"num_local_experts": 3, "moe_intermediate_size": 12, "norm_topk_prob": True},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
}


def model(folder, kind="llama", tokenizer="llama-bpe", **settings):
    """A bfloat16 model of zeros, with its config and tokenizer as side files."""
    config = kit.Config({"model_type": kind, **SIZES, **OWN.get(kind, {}), **settings})
    family = next(o.item for o in registry().architectures if kind in o.item.model_types)
    dense = config.get("mlp_only_layers", ())
    weights = {
        family.tables["hf"].by_weight[weight.name].name.format(layer=layer, expert=expert): (
            kit.Tensor.from_bytes(bytes(2 * np.prod(shape)), "bfloat16", shape)
        )
        for weight in family.weights
        for layer in config.layers
        for expert in range(3)
        if not (weight.optional or (weight.only_in if layer in dense else weight.not_in))
        if (shape := [config.count(size) for size in weight.shape])
    }
    if tokenizer:
        tokenizers.save(tokenizer, folder)
    (folder / "config.json").write_text(json.dumps(config))
    return kit.with_side_files(ckptreg.Checkpoint(weights), kit.Location.of(folder))


def written(checkpoint, tmp_path, **options):
    """The report, and the header as the `gguf` package reads it."""
    report = ckptreg.write(checkpoint, tmp_path / "m.gguf", "gguf", assets=tmp_path, **options)
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    return report, {name: field.contents() for name, field in fields.items()}


def refusal(checkpoint, tmp_path, **options):
    with pytest.raises((OptionError, UnsupportedError, DamagedError)) as caught:
        written(checkpoint, tmp_path, **options)
    assert not (tmp_path / "m.gguf").exists()
    return str(caught.value)


def edit(file, change):
    saved = json.loads(file.read_text())
    change(saved)
    file.write_text(json.dumps(saved))


def test_the_header_has_what_the_side_files_say_and_nothing_is_dropped(tmp_path):
    checkpoint, tokenizer = model(tmp_path), tokenizers.trained("llama-bpe")
    turn, end = map(tokenizer.token_to_id, ["<turn>", "</s>"])
    generation = {"eos_token_id": [turn, end], "temperature": 0.5}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    report, header = written(checkpoint, tmp_path, strict=True, verify=True)
    assert report.warnings == []
    assert header["general.file_type"] == gguf.LlamaFileType.MOSTLY_BF16
    assert header["general.sampling.temp"] == 0.5
    assert header["llama.rope.freq_base"] == 10000
    assert header["tokenizer.chat_template"] == tokenizers.TEMPLATE
    assert [header[f"tokenizer.ggml.{k}_token_id"] for k in ("eos", "eot")] == [end, turn]
    types = [gguf.TokenType(each).name for each in header["tokenizer.ggml.token_type"]]
    assert len(types) == tokenizers.ROWS
    assert types[turn - 3 : turn + 3] == ["NORMAL", *["CONTROL"] * 3, "USER_DEFINED", "UNUSED"]
    tensors = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    assert {(len(t.shape), t.tensor_type.name) for t in tensors} == {(1, "F32"), (2, "BF16")}


def test_files_of_chat_templates_outrank_the_tokenizers_config(tmp_path):
    checkpoint = model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("first")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("second")
    _, header = written(checkpoint, tmp_path, strict=True)
    keys = [f"tokenizer.chat_template{suffix}" for suffix in ("", "s", ".tool_use")]
    assert [header[key] for key in keys] == ["first", ["tool_use"], "second"]


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act gelu"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic rope_scaling"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast 8"),
        ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps"),
        ("llama", {"max_position_embeddings": 2**32}, "max_position_embeddings"),
        ("llama", {"quantization_config": {"quant_method": "other"}}, "quantization_config"),
        ("llama", {"model_type": "granite"}, "granite"),
        ("mistral", {"sliding_window": 16}, "sliding_window 16"),
        ("mistral", {"max_position_embeddings": 8192}, "sliding_window 4096"),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
            "sliding_window 16",
        ),
        ("qwen3", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3 rope_scaling"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma2", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar 256"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping None"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("olmo2", {}, "It cannot for olmo2"),
    ],
)
def test_a_setting_that_gguf_cannot_state_is_refused_by_name(kind, settings, named, tmp_path):
    assert named in refusal(model(tmp_path, kind, **settings), tmp_path)


@pytest.mark.parametrize(("head_dim", "architecture"), [(4, "qwen2"), (8, "llama")])
def test_a_qwen2_is_a_llama_where_its_heads_need_that(head_dim, architecture, tmp_path):
    _, header = written(model(tmp_path, "qwen2", head_dim=head_dim), tmp_path)
    assert header["general.architecture"] == architecture


def test_a_window_is_no_obstacle_where_it_has_no_effect(tmp_path):
    context = {"max_position_embeddings": 16}
    _, header = written(model(tmp_path, "mistral", sliding_window=16), tmp_path, config=context)
    assert header["llama.context_length"] == 16
    _, header = written(model(tmp_path, "qwen3", sliding_window=16), tmp_path, overwrite=True)
    assert header["qwen3.context_length"] == 64


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_missing_weight_is_refused(name, tmp_path):
    assert f"lacks {name}" in refusal(
        kit.rename_parameters(model(tmp_path), {name: None}), tmp_path
    )


def test_a_tensor_that_llama_cpp_would_not_load_is_refused(tmp_path):
    checkpoint, bias = model(tmp_path, "qwen3"), "model.layers.0.self_attn.o_proj.bias"
    weights = {**checkpoint.model, bias: kit.Tensor.zeros("bfloat16", (16,))}
    assert bias in refusal(evolve(checkpoint, model=weights), tmp_path)
    assert "transforms.cast" in refusal(
        checkpoint, tmp_path, transforms=[ckptreg.transforms.cast("f64")]
    )
    assert "model.embed_tokens" in refusal(checkpoint, tmp_path, names="keep")


def test_an_optimizer_does_not_follow_gemmas_norms(tmp_path):
    checkpoint = model(tmp_path, "gemma2")
    optimizer = kit.Optimizer({}, [{"params": list(checkpoint.model)}])
    with pytest.raises(UnsupportedError, match="an optimizer cannot follow"):
        ckptreg.write(evolve(checkpoint, optimizer=optimizer), tmp_path / "o", "dcp", names="gguf")


def two_first_tokens(saved):
    saved["post_processor"]["single"].insert(0, saved["post_processor"]["single"][0])


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("qwen2", lambda s: s.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        ("qwen2", lambda s: s.update(pre_tokenizer={"type": "Whitespace"}), "Whitespace"),
        ("qwen2", lambda s: s["model"].update(ignore_merges=True), "with ignore_merges"),
        ("qwen2", lambda s: s["model"].update(type="Unigram"), "Unigram"),
        ("qwen2", lambda s: s["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        ("qwen2", lambda s: s["added_tokens"][0].update(rstrip=True), "'<s>' with rstrip"),
        ("qwen2", lambda s: s["added_tokens"][0].update(id=999), "448 rows"),
        ("qwen2", lambda s: s["model"].pop("merges"), "not valid"),
        ("llama-bpe", two_first_tokens, "several bos tokens"),
        ("gemma", lambda s: s["model"]["merges"].pop(), "no merge of"),
        ("gemma", lambda s: s["model"]["vocab"].pop("<0xF0>"), "<0xF0>"),
        ("mistral", lambda s: s["pre_tokenizer"].update(split=True), "Metaspace"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_state_is_refused(kind, change, named, tmp_path):
    checkpoint = model(tmp_path, tokenizer=kind)
    edit(tmp_path / "tokenizer.json", change)
    assert named in refusal(checkpoint, tmp_path)


def test_a_missing_or_foreign_tokenizer_model_is_refused(tmp_path):
    checkpoint, file = model(tmp_path, tokenizer=None), tmp_path / "tokenizer.model"
    assert "Give assets=DIR" in refusal(checkpoint, tmp_path)
    file.write_text("IQ== 0\nIg== 1\n")
    assert "is no SentencePiece model" in refusal(checkpoint, tmp_path)
    file.write_bytes(tokenizers.sentencepiece_model(model_type="unigram"))
    assert "a model other than BPE" in refusal(checkpoint, tmp_path)


def test_the_differences_that_all_files_of_a_family_have_are_warned_of(tmp_path):
    for kind, named in {"mistral": "after every special token", "tekken": "ASCII"}.items():
        report, _ = written(model(tmp_path, tokenizer=kind), tmp_path)
        assert [named in each for each in report.warnings] == [True]
        (tmp_path / "m.gguf").unlink()
    checkpoint = model(tmp_path, tokenizer="qwen2")
    edit(tmp_path / "tokenizer.json", lambda saved: saved.update(normalizer={"type": "NFC"}))
    report, _ = written(checkpoint, tmp_path)
    assert ["NFC" in each for each in report.warnings] == [True]


VALUES = np.random.default_rng(0).normal(size=(3, 4, 256)).astype(np.float32)
QUANTIZED = [gguf.GGMLQuantizationType[name] for name in ("Q8_0", "Q4_0", "Q5_1", "TQ2_0")]


@pytest.fixture
def theirs(tmp_path):
    """A file from the `gguf` package, of an architecture that ckptreg does not know."""
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "other")
    writer.add_custom_alignment(64)
    writer.add_array("other.words", ["é", "b"])
    writer.add_array("other.nested", [[1, 2], [3]])
    writer.add_uint64("other.count", 2**40)
    writer.add_tensor("plain", VALUES[0, :, :3].astype(np.float16))
    for kind in QUANTIZED:
        writer.add_tensor(kind.name, gguf.quantize(VALUES, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "theirs.gguf"


@pytest.mark.slow
def test_quantized_tensors_read_as_the_package_decodes_them(theirs, tmp_path):
    checkpoint = ckptreg.read(theirs)
    assert np.array_equal(checkpoint.model["plain"].read(), VALUES[0, :, :3].astype(np.float16))
    for kind in QUANTIZED:
        expected, tensor = (
            gguf.dequantize(gguf.quantize(VALUES, kind), kind),
            checkpoint.model[kind.name],
        )
        assert np.array_equal(tensor.read(), expected)
        assert np.array_equal(tensor[1:, 2, 30:70].read(), expected[1:, 2, 30:70])
    ckptreg.convert(theirs, tmp_path / "ours.gguf", strict=True, verify=True)
    ours, first = (gguf.GGUFReader(file).fields for file in (tmp_path / "ours.gguf", theirs))
    for key in "general.architecture", "other.words", "other.nested", "other.count":
        assert list(map(bytes, ours[key].parts)) == list(map(bytes, first[key].parts))
    report = ckptreg.convert(theirs, tmp_path / "out", dst_fmt="safetensors")
    assert ["metadata is left out" in each for each in report.warnings] == [True]


def after(data, text, skipped, layout, value):
    """Overwrite the number that follows a name."""
    at = data.index(text) + len(text) + skipped
    return data[:at] + struct.pack(layout, value) + data[at + struct.calcsize(layout) :]


@pytest.mark.parametrize(
    ("damage", "error", "named"),
    [
        (lambda d: d[:-100], DamagedError, "cut short"),
        (lambda d: after(d, b"GGUF", 0, "<I", 9), UnsupportedError, "version 9"),
        (lambda d: after(d, b"GGUF", 0, ">I", 3), UnsupportedError, "big-endian"),
        (lambda d: after(d, b"GGUF", 4, "<Q", 2**60), DamagedError, "cut short"),
        (lambda d: after(d, b"other.words", 8, "<Q", 2**60), DamagedError, "cut short"),
        (lambda d: after(d, b"other.count", 0, "<I", 77), DamagedError, "77"),
        (lambda d: after(d, b"general.alignment", 4, "<I", 0), DamagedError, "alignment is 0"),
        (lambda d: after(d, b"plain", 0, "<I", 2**31), DamagedError, "dims"),
        (lambda d: after(d, b"plain", 4, "<Q", 2**62), DamagedError, "theirs.gguf"),
        (lambda d: after(d, b"plain", 20, "<I", 200), UnsupportedError, "type 200"),
        (lambda d: after(d, b"Q8_0", 4, "<Q", 250), DamagedError, "block size"),
        (lambda d: after(d, b"Q8_0", 32, "<Q", 0), DamagedError, "Q8_0 lies at 0"),
        (lambda d: d.replace(b"Q4_0", b"Q8_0"), DamagedError, "'Q8_0' twice"),
    ],
)
def test_a_damaged_file_is_refused(damage, error, named, theirs):
    theirs.write_bytes(damage(theirs.read_bytes()))
    with pytest.raises(error, match=named):
        ckptreg.read(theirs)


@pytest.mark.slow
def test_no_byte_of_a_header_can_crash_the_reader(theirs):
    data = theirs.read_bytes()
    for at in range(gguf.GGUFReader(theirs).data_offset):
        theirs.write_bytes(data[:at])
        with pytest.raises(DamagedError):
            ckptreg.read(theirs, "gguf")
        theirs.write_bytes(data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :])
        try:
            assert len(ckptreg.read(theirs, "gguf").model) == 1 + len(QUANTIZED)
        except (DamagedError, UnsupportedError):
            continue


@pytest.mark.parametrize(("name", "shape"), [("é" * 32, (2,)), ("w", (1,) * 5)])
def test_what_ggml_cannot_hold_is_refused(name, shape, tmp_path):
    checkpoint = ckptreg.Checkpoint({name: kit.Tensor.zeros("float32", shape)})
    with pytest.raises(UnsupportedError, match=f"and not {name}"):
        ckptreg.write(checkpoint, tmp_path / "m.gguf", "gguf", tensors_only=True)


def command(blocked, *arguments):
    """Run the command line in a process that cannot import the module."""
    code = f"import sys; sys.modules[{blocked!r}] = None; "
    code += "from ckptreg.__main__ import run; sys.exit(run())"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_without_the_extra_the_message_says_what_to_install(theirs, tmp_path):
    ckptreg.write(model(tmp_path), tmp_path / "hf", "hf")
    reading = command("gguf", "inspect", theirs)
    assert "is a GGUF file" in reading.stderr
    writing = command("gguf", "convert", tmp_path / "hf", tmp_path / "m.gguf", "--to", "gguf")
    for done in reading, writing:
        assert done.returncode == 2
        assert "pip install 'gguf>=" in done.stderr


@pytest.mark.slow
def test_a_bfloat16_model_is_written_without_torch(tmp_path):
    ckptreg.write(model(tmp_path), tmp_path / "hf", "hf")
    done = command("torch", "convert", tmp_path / "hf", tmp_path / "m.gguf", "--to", "gguf")
    assert done.returncode == 0, done.stderr
