"""Megatron's own checkpoints from the corpus, packed as NeMo's source packs them."""

import json
import shutil
import tarfile

import pytest
import torch
import yaml

import ckptreg
from ckptreg import toolkit as kit
from tests.support.compare import assert_same_tree, labelled
from tests.support.corpus import Case
from tests.support.llama import save_meta

LEGACY, DISTRIBUTED = Case("megatron-legacy-tp2-pp2"), Case("megatron-torch-dist-tp2-pp2")


def weights(tensors):
    return {key: tensor for key, tensor in tensors.items() if key.startswith("model/")}


def packed(folder, mode="w:"):
    with tarfile.open(folder.with_suffix(".nemo"), mode) as tar:
        tar.add(folder, arcname=".")
    return folder.with_suffix(".nemo")


def nemo_1(folder, **settings):
    folder.mkdir()
    (folder / "model_config.yaml").write_text(yaml.safe_dump(settings))
    return folder


def save_distributed(source, folder, prefix):
    """Megatron's format, with the prefix that NeMo's wrappers give each key."""
    changes = [ckptreg.transforms.rename({"*": f"{prefix}*"}), ckptreg.transforms.drop("extra")]
    scratch = folder.parent.parent / "scratch"
    ckptreg.convert(source, scratch, dst_options={"names": "keep"}, transforms=changes)
    shutil.move(next(path for path in scratch.iterdir() if path.is_dir()), folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    ckptreg.convert(save_meta(folder / "meta"), folder / "hf", dst_fmt="hf")
    ckptreg.convert(folder / "hf", folder / "megatron", dst_fmt="megatron")
    return folder


def sizes(llama):
    config = json.loads((llama / "hf/config.json").read_text())
    return {
        "hidden_size": config["hidden_size"],
        "num_layers": config["num_hidden_layers"],
        "num_attention_heads": config["num_attention_heads"],
        "num_query_groups": config["num_key_value_heads"],
        "position_embedding_type": "rope",
        "rotary_base": 77,
        "seq_length": 64,
        "scale_factor": 32.0,
    }


def assert_is_the_llama(source, llama, out):
    ckptreg.convert(source, out, dst_fmt="hf")
    assert_same_tree(labelled(ckptreg.read(out)), labelled(ckptreg.read(llama / "hf")))
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (77, 32)


@pytest.fixture
def rank_folders(tmp_path):
    folder = nemo_1(
        tmp_path / "model", tensor_model_parallel_size=2, pipeline_model_parallel_size=2
    )
    for file in LEGACY.folder.glob("**/mp_rank_*/model_optim_rng.pt"):
        tp, pp = file.parent.name.split("_")[2:]
        state = kit.load_torch_save(kit.Location.of(file).open())["model"]
        (home := folder / f"tp_rank_{tp}_pp_rank_{pp}").mkdir()
        state = {f"model.{k}": v.read() if v else v for k, v in state.items()}
        torch.save(state, home / "model_weights.ckpt")
    return folder


@pytest.fixture
def nemo_2(tmp_path, llama):
    folder = tmp_path / "step=9-last"
    (folder / "context/nemo_tokenizer").mkdir(parents=True)
    (folder / "context/nemo_tokenizer/tokenizer_config.json").write_text("{}")
    save_distributed(llama / "megatron", folder / "weights", "module.")
    restate(folder, llama)
    return folder


def restate(folder, llama, **changes):
    silu = {"_target_": "torch.nn.functional.silu", "_call_": False}
    config = {"gated_linear_unit": True, "activation_func": silu, "normalization": "RMSNorm"}
    config |= sizes(llama) | changes
    (folder / "context/model.yaml").write_text(yaml.safe_dump({"config": config}))


@pytest.mark.parametrize("mode", ["w:", "w:gz"])
def test_a_state_dict_keeps_its_names(tmp_path, mode):
    state = torch.nn.Sequential(torch.nn.Conv1d(3, 4, 3), torch.nn.BatchNorm1d(4)).state_dict()
    (folder := tmp_path / "model").mkdir()
    torch.save(state, folder / "model_weights.ckpt")
    (folder / "model_config.yaml").write_text("sample_rate: 16000\n")
    assert ckptreg.read(folder).origin.format == "fsdp-full"
    ckptreg.convert(packed(folder, mode), tmp_path / "out", dst_fmt="dcp", verify=True)
    assert_same_tree({k: t.read() for k, t in ckptreg.read(tmp_path / "out").model.items()}, state)
    assert (tmp_path / "out/model_config.yaml").read_text() == "sample_rate: 16000\n"


def test_ranks_are_joined(rank_folders):
    assert_same_tree(labelled(ckptreg.read(packed(rank_folders))), weights(labelled(LEGACY.read())))


def test_a_missing_rank_is_refused(rank_folders):
    shutil.rmtree(rank_folders / "tp_rank_01_pp_rank_001")
    with pytest.raises(ckptreg.CkptregError, match="tp_rank_01_pp_rank_001"):
        ckptreg.read(packed(rank_folders))


def test_distributed_weights_in_an_archive(tmp_path):
    folder = nemo_1(tmp_path / "model")
    save_distributed(DISTRIBUTED.entry, folder / "model_weights", "model.")
    ckptreg.convert(packed(folder, "w:gz"), tmp_path / "out", dst_fmt="megatron", verify=True)
    assert_same_tree(labelled(ckptreg.read(tmp_path / "out")), labelled(DISTRIBUTED.read()))


def test_the_config_comes_from_nemo_1s_yaml(llama, tmp_path):
    own = {
        "activation": "fast-swiglu",
        "normalization": "rmsnorm",
        "scale_positional_embedding": True,
    }
    folder = nemo_1(tmp_path / "model", **sizes(llama), **own)
    save_distributed(llama / "megatron", folder / "model_weights", "model.")
    assert_is_the_llama(packed(folder), llama, tmp_path / "hf")


def test_the_config_comes_from_nemo_2s_yaml(nemo_2, llama, tmp_path):
    assert_is_the_llama(nemo_2.parent, llama, tmp_path / "hf")
    assert (tmp_path / "hf/tokenizer_config.json").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_func": {"_target_": "torch.nn.functional.gelu"}}, "swiglu False"),
        ({"old_context_len": 4096}, "old_context_len 4096"),
        ({"num_layers": 40}, "another run"),
    ],
)
def test_settings_of_another_model_are_refused(nemo_2, llama, tmp_path, changes, message):
    restate(nemo_2, llama, **changes)
    with pytest.raises(ckptreg.CkptregError, match=message):
        ckptreg.convert(nemo_2, tmp_path / "hf", dst_fmt="hf")


def test_yaml_runs_no_code_and_an_unfinished_save_is_refused(nemo_2, tmp_path):
    (nemo_2 / "context/model.yaml").write_text("config: !!python/object/apply:print [1]\n")
    with pytest.raises(ckptreg.DamagedError, match="not plain YAML"):
        ckptreg.read(nemo_2)
    (tmp_path / f"{nemo_2.name}-unfinished").touch()
    with pytest.raises(ckptreg.DamagedError, match="not saved to its end"):
        ckptreg.read(nemo_2)


def test_commands_that_read_the_weights_as_megatron_still_do(cli, nemo_2, tmp_path):
    assert cli("convert", nemo_2, tmp_path / "same").code == 0
    assert all(name.startswith("module.") for name in ckptreg.read(tmp_path / "same").model)
    assert cli("convert", nemo_2, tmp_path / "x.safetensors", "--exclude", "module.emb*").code == 0
    renamed = "--rename", "module=", "-w", "names=keep"
    assert cli("convert", nemo_2, tmp_path / "renamed", "--to", "dcp", *renamed).code == 0
