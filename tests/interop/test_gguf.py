"""llama.cpp runs our files, and gives the tokens and the results of transformers."""

import json
import random

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from attrs import evolve

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.transforms import cast
from tests.support import families, llama_cpp, tokenizers

PROMPT = "we'll merge 1234 shards, then resume\n\nthe run at step 12345 and merge the shards again"
TEXT = f"{PROMPT}  WE'LL ReMerge\t é 层 🦙 x-y/z  \n \r\n 1.5e-3,   again "
CLOSE, FAR = 0.005, 0.05
"""Bounds on the relative error of the logits, for a right file and for a wrong one."""

# Rows of a multiple of 32 values can be quantized.
SIZES = {"vocab_size": tokenizers.ROWS, "hidden_size": 32, "intermediate_size": 96, "head_dim": 16}
SIZES |= {"max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 5, "num_hidden_layers": 3}


def rope(scaling, **more):
    return {"rope_parameters": {"rope_theta": 500.0, **scaling, **more}}


MODELS = {
    "llama": ("llama", "llama2", {"attention_bias": True, "mlp_bias": True, **rope(LINEAR)}),
    "llama3": (
        "llama",
        "llama-bpe",
        {"tie_word_embeddings": True, **rope(LLAMA3, original_max_position_embeddings=32)},
    ),
    "mistral": ("mistral", "tekken", {"sliding_window": None, **rope(YARN, attention_factor=1.5)}),
    "mixtral": ("mixtral", "mistral", {}),
    "qwen2": ("qwen2", "qwen2", {"head_dim": 8}),
    "qwen2-wide": ("qwen2", "smollm", {}),
    "qwen3": ("qwen3", "qwen2", {"tie_word_embeddings": True, **rope(YARN)}),
    "qwen3_moe": ("qwen3_moe", "qwen2", {"moe_intermediate_size": 64}),
    "gemma": ("gemma", "gemma", {}),
    "gemma2": (
        "gemma2",
        "gemma",
        {**GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0, **rope(LINEAR)},
    ),
    "gemma3": (
        "gemma3_text",
        "gemma",
        {
            **GEMMA,
            "sliding_window_pattern": 3,
            "rope_parameters": {
                "full_attention": {**LINEAR, "rope_theta": 900.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            },
        },
    ),
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For a model's name, its `save_pretrained` folder, the prompt's ids and the last logits."""
    root, made = tmp_path_factory.mktemp("gguf"), {}

    def save(name):
        if name not in made:
            model_type, kind, settings = MODELS[name]
            model = families.build(model_type, **SIZES | settings, attn_implementation="eager")
            model.save_pretrained(root / name)
            tokenizers.save(kind, root / name)
            ids = tokenizers.trained(kind).encode(PROMPT).ids
            made[name] = root / name, ids, last_logits(model, ids)
        return made[name]

    return save


def last_logits(model, ids):
    return model(torch.tensor([ids])).logits[0, -1].detach().numpy()


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def error_of(file, expected):
    _, ids, logits = expected
    found_ids, found = llama_cpp.last_logits(file, PROMPT)
    assert found_ids == ids
    return relative_error(found, logits)


@each_model
def test_llama_cpp_gives_the_logits_of_transformers(name, saved, tmp_path):
    ckptreg.write(saved(name)[0], tmp_path / "m.gguf", "gguf", verify=True, max_memory="96K")
    assert error_of(tmp_path / "m.gguf", saved(name)) < CLOSE


def other_row_order(model):
    heads = {"attn_q": 4, "attn_k": 2}
    return {
        name: kit.Rotary(heads[module]).to_hf([tensor], kit.Config())[0]
        for name, tensor in model.items()
        if (module := name.split(".")[-2]) in heads
    }


def norms_without_one(model):
    norms = {name: t.read() - 1 for name, t in model.items() if name.endswith("norm.weight")}
    return ckptreg.Checkpoint.from_state_dict(norms).model


def experts_reversed(model):
    return {name: tensor[::-1] for name, tensor in model.items() if "_exps" in name}


def no_divisors(model):
    return ckptreg.Checkpoint.from_state_dict({"rope_freqs.weight": torch.ones(8)}).model


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        *((name, other_row_order) for name in MODELS),
        *((name, norms_without_one) for name in ("gemma", "gemma2", "gemma3")),
        *((name, experts_reversed) for name in ("mixtral", "qwen3_moe")),
        ("llama3", no_divisors),
    ],
)
def test_a_wrong_mapping_would_show(name, mistake, saved, tmp_path):
    ckptreg.write(saved(name)[0], tmp_path / "right.gguf", "gguf")
    right = ckptreg.read(tmp_path / "right.gguf")
    wrong = evolve(right, model={**right.model, **mistake(right.model)})
    ckptreg.write(wrong, tmp_path / "wrong.gguf", "gguf")
    assert error_of(tmp_path / "wrong.gguf", saved(name)) > FAR


@each_model
def test_the_file_converts_to_itself_and_back_to_the_same_model(name, saved, tmp_path):
    folder, ids, logits = saved(name)
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    ckptreg.write(folder, first, "gguf")
    ckptreg.convert(first, second, strict=True)
    fields = [
        {k: f.contents() for k, f in gguf.GGUFReader(p).fields.items()} for p in (first, second)
    ]
    assert fields[0] == fields[1]
    assert ckptreg.diff(first, second).equal

    if name == "llama3":
        with pytest.raises(kit.OptionError, match=r"rope_freqs.weight scales .*assets"):
            ckptreg.write(first, tmp_path / "back", "hf")
    ckptreg.write(first, tmp_path / "back", "hf", assets=folder if name == "llama3" else None)
    load = transformers.AutoModelForCausalLM.from_pretrained
    back = load(tmp_path / "back", attn_implementation="eager", experts_implementation="eager")
    assert relative_error(last_logits(back, ids), logits) < 1e-4
    if name != "llama3":
        assert back.config.eos_token_id == fields[0]["tokenizer.ggml.eos_token_id"]


@pytest.mark.parametrize(
    ("name", "fmt", "options"),
    [
        ("qwen2", "megatron", {"layout": "tp=2"}),
        ("mixtral", "fairscale", {"layout": "tp=2"}),
        ("qwen3_moe", "dcp", {"layout": "dp=3", "names": "hf-stacked"}),
    ],
)
def test_a_training_checkpoint_needs_only_the_assets(name, fmt, options, saved, tmp_path):
    folder = saved(name)[0]
    ckptreg.write(folder, tmp_path / "run", fmt, **options)
    bare = evolve(ckptreg.read(tmp_path / "run"), side_files={})
    ckptreg.write(bare, tmp_path / "m.gguf", "gguf", assets=folder)
    assert error_of(tmp_path / "m.gguf", saved(name)) < CLOSE


@pytest.mark.parametrize(("name", "dtype"), [("mixtral", "f16"), ("gemma3", "bf16")])
def test_a_16_bit_file_runs_and_is_quantized(name, dtype, saved, tmp_path):
    file, small = tmp_path / "m.gguf", tmp_path / "q8.gguf"
    ckptreg.write(saved(name)[0], file, "gguf", transforms=[cast(dtype)])
    assert error_of(file, saved(name)) < FAR
    ckptreg.write(saved(name)[0], tmp_path / "f32.gguf", "gguf")
    assert ckptreg.diff(file, tmp_path / "f32.gguf", only="*norm.weight").equal
    llama_cpp.run("quantize", file, small, "Q8_0", 1)
    assert not ckptreg.diff(file, small, ignore_dtype=True).equal
    assert ckptreg.diff(file, small, ignore_dtype=True, atol=0.01, max_memory="96K").equal


def test_the_parts_of_a_split_file_are_read_as_one(saved, tmp_path):
    whole = tmp_path / "whole.gguf"
    ckptreg.write(saved("qwen2")[0], whole, "gguf")
    llama_cpp.run("gguf-split", "--split-max-tensors", 10, whole, tmp_path / "m")
    _, second, third = sorted(tmp_path.glob("m-*"))
    ckptreg.convert(second, tmp_path / "joined.gguf", strict=True)
    assert (tmp_path / "joined.gguf").read_bytes() == whole.read_bytes()
    third.write_bytes(second.read_bytes())
    with pytest.raises(kit.DamagedError, match="not those of one model"):
        ckptreg.read(second)
    third.unlink()
    with pytest.raises(kit.NotFoundError, match=third.name):
        ckptreg.read(second)


def with_tokenizer(saved, assets, file):
    checkpoint = ckptreg.read(saved("llama")[0])
    config = {"config.json": checkpoint.side_files["config.json"]}
    ckptreg.write(evolve(checkpoint, side_files=config), file, "gguf", assets=assets)
    return file


def scrambled(text):
    pieces = [text[at : at + length] for at in range(len(text)) for length in (1, 2, 5)]
    return text + "".join(random.Random(0).choices(pieces, k=2000))


@pytest.mark.parametrize("kind", [*tokenizers.BYTE_LEVEL, *tokenizers.BYTE_FALLBACK])
def test_llama_cpp_gives_the_ids_of_tokenizer_json(kind, saved, tmp_path):
    tokenizers.save(kind, tmp_path / "assets")
    file = with_tokenizer(saved, tmp_path / "assets", tmp_path / "m.gguf")
    # After a special token, Mistral's alone has no space. The report warns of that.
    text = scrambled(TEXT) + ("" if kind == "mistral" else "<turn>we'll <think> run</s>\n")
    assert llama_cpp.token_ids(file, text) == tokenizers.trained(kind).encode(text).ids
    pre = gguf.GGUFReader(file).get_field("tokenizer.ggml.pre")
    assert (pre and pre.contents()) == (kind if kind in tokenizers.BYTE_LEVEL else None)


def test_llama_cpp_gives_the_ids_of_sentencepiece(saved, tmp_path):
    model = tokenizers.sentencepiece_model(add_dummy_prefix=False, user_defined_symbols="▁▁,<b>")
    (tmp_path / "tokenizer.model").write_bytes(model)
    file, text = with_tokenizer(saved, tmp_path, tmp_path / "m.gguf"), f"{scrambled(TEXT)}<b>at"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(text, add_bos=True)
    assert llama_cpp.token_ids(file, text) == expected


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GemmaTokenizer", "Qwen2Tokenizer"])
def test_llama_cpp_gives_the_ids_of_the_classes_of_transformers(name, saved, tmp_path):
    if name == "Qwen2Tokenizer":
        model = json.loads(tokenizers.trained("qwen2").to_str())["model"]
        merges = list(map(tuple, model["merges"]))
        tokenizer = transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=merges)
    else:
        (tmp_path / "tokenizer.model").write_bytes(tokenizers.sentencepiece_model())
        tokenizer = getattr(transformers, name).from_pretrained(tmp_path, add_bos_token=True)
    tokenizer.save_pretrained(tmp_path / "assets")
    file, text = with_tokenizer(saved, tmp_path / "assets", tmp_path / "m.gguf"), scrambled(TEXT)
    assert llama_cpp.token_ids(file, text) == tokenizer(text).input_ids


def test_a_published_model_gives_the_same_tokens_and_text(smollm, tmp_path):
    file, small = tmp_path / "smollm.gguf", tmp_path / "q8.gguf"
    ckptreg.write(smollm, file, "gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    question = [{"role": "user", "content": "What is the capital of France, and what is 12 + 30?"}]
    prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    assert llama_cpp.token_ids(file, prompt) == tokenizer(prompt).input_ids
    # GPT2Tokenizer ignores the file's rule for digits, which shows after a run of spaces.
    as_saved, text = transformers.PreTrainedTokenizerFast.from_pretrained(smollm), scrambled(TEXT)
    assert llama_cpp.token_ids(file, text) == as_saved(text).input_ids

    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    inputs = tokenizer(prompt, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=20, do_sample=False)[
        0, len(inputs.input_ids[0]) :
    ]
    expected = tokenizer.decode(new, skip_special_tokens=True)
    assert "Paris" in expected
    assert llama_cpp.greedy_text(file, prompt, 20).split(" [end of text]")[0].strip() == expected

    llama_cpp.run("quantize", file, small, "Q8_0", 1)
    assert "Paris" in llama_cpp.greedy_text(small, prompt, 10)
    file.unlink()
    small.unlink()
