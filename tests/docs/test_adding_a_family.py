"""The family and the convention that the manual shows work with the bundled ones."""

import json
import types

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckptreg
from ckptreg.errors import OptionError
from tests.docs.pages import Page

CONFIG = {"model_type": "heron", "hidden_size": 4, "num_attention_heads": 2, "head_dim": 2}
CONFIG |= {"intermediate_size": 6, "vocab_size": 5, "num_hidden_layers": 1}


@pytest.fixture
def plugin():
    module = types.ModuleType("heron")
    family, convention, _ = Page.named("adding-a-family.md").blocks("python")
    exec(family + convention, vars(module))
    remove = ckptreg.register(module)
    yield module
    remove()


def save(folder, model_type, mlp, more=()):
    layer = {f"self_attn.{k}_proj.weight": (4, 4) for k in "qkvo"} | dict(more)
    layer |= {f"{mlp}.{k}_proj.weight": (6, 4) for k in ("gate", "up")}
    layer |= {f"{mlp}.down_proj.weight": (4, 6)}
    layer |= {f"{k}_layernorm.weight": (4,) for k in ("input", "post_attention")}
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (5, 4), "lm_head.weight": (5, 4)}
    shapes |= {"model.norm.weight": (4,)}
    random = np.random.default_rng(0).random
    weights = {name: random(shape, np.float32) for name, shape in shapes.items()}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": model_type}))
    return weights


def gate_and_up(weights, mlp):
    return np.vstack([weights[f"model.layers.0.{mlp}.{k}_proj.weight"] for k in ("gate", "up")])


@pytest.mark.usefixtures("plugin")
def test_a_new_family_gets_the_bundled_conventions(tmp_path):
    more = {f"self_attn.{k}_norm.weight": (2,) for k in "qk"}
    more |= {f"self_attn.{k}_proj.bias": (4,) for k in "qkv"}
    weights = save(tmp_path / "in", "heron", "feed_forward", more)
    ckptreg.write(tmp_path / "in", tmp_path / "out", "safetensors", names="megatron")
    found = load_file(tmp_path / "out/model.safetensors")["decoder.layers.0.mlp.linear_fc1.weight"]
    assert np.array_equal(found, gate_and_up(weights, "feed_forward"))
    with pytest.raises(OptionError, match="kiln"):  # it has no rows for the norms of Q and K
        ckptreg.write(tmp_path / "in", tmp_path / "kiln", "safetensors", names="kiln")


def test_the_tutorials_family_and_trainer_work(tmp_path):
    module = types.ModuleType("tutorial")
    *_, trainer, family = Page.named("plugins.md").blocks("python")
    exec(f"from ckptreg import toolkit as kit\n{trainer}{family}", vars(module))
    module.ckptreg_readers = ckptreg.hookimpl(lambda: [module.TinyReader()])
    module.ckptreg_writers = ckptreg.hookimpl(lambda: [module.TinyWriter()])
    weights = save(tmp_path / "in", "wren", "feed_forward")
    remove = ckptreg.register(module)
    try:
        ckptreg.write(tmp_path / "in", tmp_path / "step", "tiny", names="megatron")
        step = ckptreg.read(tmp_path / "step")
    finally:
        remove()
    assert step.origin.format == "tiny"
    found = step.model["decoder.layers.0.mlp.linear_fc1.weight"].read()
    assert np.array_equal(found, gate_and_up(weights, "feed_forward"))


@pytest.mark.usefixtures("plugin")
def test_a_new_convention_serves_the_bundled_families(tmp_path):
    weights = save(tmp_path / "in", "llama", "mlp")
    ckptreg.write(tmp_path / "in", tmp_path / "out", "safetensors", names="kiln")
    found = load_file(tmp_path / "out/model.safetensors")["h.0.fc1.weight"]
    assert np.array_equal(found, gate_and_up(weights, "mlp"))
    ckptreg.convert(tmp_path / "out", tmp_path / "back", dst_fmt="hf")
    assert ckptreg.digest(tmp_path / "back") == ckptreg.digest(tmp_path / "in")
