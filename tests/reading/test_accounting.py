"""Each file of a source's folder is converted, carried along, or named as dropped."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.errors import OptionError
from tests.support.compare import arange
from tests.support.corpus import Case, cases
from tests.support.llama import said

WEIGHTS = {"fc.weight": arange(4, 2), "fc.bias": arange(4)}


def put(folder, files):
    """Each file holds text, or what torch.save makes of anything else."""
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            file.write_text(content)
        elif name.endswith(".safetensors"):
            save_file(content, file)
        else:
            torch.save(content, file)
    return folder


def hf_folder(folder, files):
    return put(
        folder, {"config.json": '{"model_type": "novel"}', "model.safetensors": WEIGHTS} | files
    )


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def trained():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize("case", cases(), ids=str)
def test_nothing_of_a_producers_own_folder_is_left_out(case, cli):
    assert cli("inspect", case.entry, "--json").json["left_out"] == []


@pytest.mark.parametrize(
    "name",
    [
        "dcp-fsdp2-world3",
        "deepspeed-zero2-bf16-w3",
        "deepspeed-universal-from-zero2",
        "fairscale-llama2-mp2",
        "megatron-torch-dist-tp2-pp2",
        "metaseq-mp2-dp3",
        "ranks-dtensor-fsdp2",
    ],
)
def test_an_unknown_trainers_state_is_named_in_every_format(name, tmp_path, cli):
    source = shutil.copytree(Case(name).folder / "checkpoint", tmp_path / "step")
    put(source, {"critic/head.pt": WEIGHTS, "critic/notes.md": "x", "logs/run.log": "x"})
    assert cli("inspect", source, "--json").json["left_out"] == ["critic/head.pt"]
    refused = cli("convert", source, tmp_path / "out", "--strict")
    assert (refused.code, "critic/head.pt" in refused.err) == (2, True)


def test_dropping_a_part_accepts_the_loss_of_the_files_named_like_it(tmp_path, cli):
    source = hf_folder(tmp_path / "in", {"optimizer.pt": WEIGHTS, "dataloader.pt": {"at": 3}})
    command = "convert", source, tmp_path / "out", "--to", "dcp", "--strict", "--drop", "optimizer"
    assert "dataloader.pt" in cli(*command).err
    result = cli(*command, "--drop", "extra")
    assert result.code == 0
    assert "Left out, as asked: optimizer.pt" in result.err


def test_what_lies_around_the_one_checkpoint_of_a_folder_is_named(tmp_path):
    step = put(tmp_path / "step", {"train/rank0.pt": {"step": 2}, "train/rank1.pt": {"step": 2}})
    put(step, {"progress.yaml": "step: 2", "train.log": "x", "README.md": "x"})
    ckptreg.write(trained(), step / "state", "dcp")
    (warning,) = ckptreg.convert(step, tmp_path / "out").warnings
    assert warning.endswith("progress.yaml, train/rank0.pt, train/rank1.pt.")


def test_a_step_folder_is_not_read_as_its_random_state(tmp_path, cli):
    step = put(tmp_path / "step", {"rng.pt": {"cpu": torch.get_rng_state()}})
    ckptreg.write(WEIGHTS, step / "model", "dcp")
    with pytest.raises(OptionError, match=r"rng\.pt\) has no weights.*model/.*keep this folder"):
        ckptreg.convert(step, tmp_path / "out")
    assert "model/.metadata" in cli("inspect", step, "--json").json["left_out"]
    assert [fault.kind for fault in ckptreg.check(step).faults] == ["no-weights"]


def test_the_other_saves_of_a_run_are_named_without_a_warning(tmp_path):
    for tag in "best", "global_step9":
        ckptreg.write(trained(), tmp_path / "run", "deepspeed", tag=tag, overwrite=True)
    report = ckptreg.convert(tmp_path / "run", tmp_path / "out", strict=True)
    assert "other saves, and are not read: best." in said(report)


def test_a_stray_file_deep_in_a_folder_that_is_read_is_found(tmp_path):
    ckptreg.write(trained(), tmp_path / "run", "dcp", accelerate=True)
    put(tmp_path / "run", {"optimizer_0/second.pt": WEIGHTS})
    assert "optimizer_0/second.pt" in said(ckptreg.read(tmp_path / "run"), "dropped")


@pytest.mark.slow
def test_the_subfolders_of_a_model_are_carried_and_its_saves_are_not(tmp_path):
    parts = {
        "additional_chat_templates/tool_use.jinja": "{{ tools }}",
        "1_Pooling/config.json": "{}",
        "2_Dense/model.safetensors": WEIGHTS,
    }
    source = hf_folder(
        tmp_path / "in", {**parts, ".git/HEAD": "x", "runs/events.out.tfevents": "x"}
    )
    hf_folder(source / "checkpoint-5", {})
    hf_folder(source / "fp16", {})
    (source / "loop").symlink_to(source)
    report = ckptreg.convert(source, tmp_path / "out", verify=True)
    assert files_in(tmp_path / "out") == {"config.json", "model.safetensors", *parts}
    for name in parts:
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()
    for name in "checkpoint-5/model.safetensors", "fp16/model.safetensors", "loop/":
        assert name in said(report, "dropped")


def test_chat_templates_outlast_another_format_and_come_with_assets(tmp_path):
    template = "additional_chat_templates/tool_use.jinja"
    source = hf_folder(tmp_path / "in", {template: "{{ tools }}"})
    ckptreg.convert(source, tmp_path / "dcp", dst_fmt="dcp")
    ckptreg.convert(tmp_path / "dcp", tmp_path / "back", dst_fmt="hf", strict=True)
    ckptreg.write(WEIGHTS, tmp_path / "new", "hf", assets=source)
    assert template in files_in(tmp_path / "back") & files_in(tmp_path / "new")


def test_many_files_are_all_named(tmp_path):
    source = hf_folder(tmp_path / "in", {f"buffer_{rank}.pt": "x" for rank in range(100)})
    put(source, {"zeta.pt": "x"})
    assert said(ckptreg.read(source), "dropped").endswith("buffer_*.pt (100 of them), zeta.pt.")


class Bare(kit.Reader):
    """It knows nothing of side files."""

    name = "bare"

    def detect(self, location):
        return None

    def read(self, location, options):
        return kit.Checkpoint(kit.load_safetensors((location / "model.safetensors").open())[0])

    @kit.hookimpl
    def ckptreg_readers(self):
        return [self]


def test_a_third_partys_reader_is_accounted_for(tmp_path):
    source = hf_folder(tmp_path / "in", {"adam.pt": WEIGHTS})
    remove = ckptreg.register(Bare())
    try:
        checkpoint = ckptreg.read(source, "bare")
    finally:
        remove()
    assert said(checkpoint, "dropped").endswith(": adam.pt.")
    assert "config.json" in said(checkpoint, "info")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("adapter_model.safetensors", {}, "holds no weights"),
        ("part.safetensors", {"q.lora_A.weight": torch.empty(0), **WEIGHTS}, "q.lora_A.weight"),
        ("optimizer.pt", trained()["optimizer"], "only an optimizer"),
    ],
)
def test_a_checkpoint_without_weights_is_a_fault_and_a_warning(name, content, message, tmp_path):
    source = put(tmp_path, {name: content}) / name
    (fault,) = ckptreg.check(source).faults
    assert (fault.kind, message in fault.message) == ("no-weights", True)
    assert fault.message in ckptreg.convert(source, tmp_path / "out", dst_fmt="dcp").warnings


@pytest.fixture
def template(tmp_path):
    ckptreg.write(trained() | {"scheduler": {"last_epoch": 0}}, tmp_path / "template", "dcp")
    return tmp_path / "template"


@pytest.mark.parametrize(
    ("files", "entry", "place"),
    [
        ({"model.safetensors": "weights", "optimizer.pt": "moments"}, "", "optimizer.pt"),
        ({"model.safetensors": "weights", "state/a.pt": "moments"}, "", "state/a.pt"),
        ({"model.safetensors": "weights", "optim.pkl": "moments"}, "", "optim.pkl"),
        ({"model.pt": "weights", "optimizer.pt": "moments"}, "model.pt", "optimizer.pt"),
        ({"model.safetensors": "weights", ".optimizer/0.pt": "moments"}, "", ".optimizer/0.pt"),
        ({"a/model.pt": "weights", "opt.pt": "moments"}, "a", "opt.pt"),
        ({"model.pt": "weights", "model.optim.pt": "moments"}, "model.pt", "model.optim.pt"),
        ({"all.pt": "custom"}, "all.pt", "extra/opt"),
    ],
)
def test_a_template_never_zeroes_state_that_the_source_may_have(files, entry, place, template):
    state = trained()
    contents = {"weights": state["model"], "moments": state["optimizer"]}
    contents["custom"] = {"model": state["model"], "opt": state["optimizer"]["state"]}
    source = put(template.with_name("in"), {k: contents[v] for k, v in files.items()}) / entry
    out = template.with_name("out")
    with pytest.raises(OptionError, match=f"may have it in .*{place}.*loses its moments"):
        ckptreg.convert(source, out, like=template)
    report = ckptreg.convert(
        source, out, like=template, transforms=[ckptreg.transforms.drop("optimizer")]
    )
    assert "for 0.weight, 0.bias, 1.weight, 1.bias: it starts at 0" in said(report)
    assert "from the template: lr, betas" in said(report)


def test_a_template_does_not_replace_a_schedule_that_lies_in_a_file(template):
    source = put(template.with_name("in"), {"all.pt": trained(), "scheduler.pt": {"last_epoch": 9}})
    with pytest.raises(OptionError, match=r"needs scheduler.*scheduler\.pt"):
        ckptreg.convert(source, template.with_name("out"), like=template)


def test_another_copy_of_released_weights_does_not_stop_a_fresh_start(template):
    weights = trained()["model"]
    source = put(template.with_name("in"), {"model.safetensors": weights, "tf_model.h5": "x"})
    ckptreg.convert(source, template.with_name("out"), like=template)
    state = ckptreg.read(template.with_name("out")).optimizer.state
    assert not state["0.weight"]["exp_avg"].read().any()


@pytest.fixture
def positional(tmp_path):
    """Layers of one shape, in an order that is not the alphabet's."""
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in "qkvo"})
    optimizer = torch.optim.AdamW(model.parameters())
    sum(n * layer.weight.sum() for n, layer in enumerate(model.values(), 1)).backward()
    optimizer.step()
    put(tmp_path, {"optimizer.bin": optimizer.state_dict(), "model.pt": model.state_dict()})
    put(tmp_path, {"model.safetensors": model.state_dict()})
    return {f"{name}.weight": optimizer.state[model[name].weight]["exp_avg"] for name in model}


def test_names_for_positions_come_from_a_modules_order_and_never_a_sorted_one(positional, tmp_path):
    named = ckptreg.read(tmp_path / "optimizer.bin", param_names=tmp_path / "model.pt")
    for name, moment in positional.items():
        assert torch.equal(named.optimizer.state[name]["exp_avg"].read(), moment)
    ckptreg.convert(tmp_path / "model.safetensors", tmp_path / "again.pt", dst_fmt="fsdp-full")
    for lender in "model.safetensors", "again.pt":
        with pytest.raises(OptionError, match="are sorted"):
            ckptreg.read(tmp_path / "optimizer.bin", param_names=tmp_path / lender)


@pytest.mark.usefixtures("positional")
def test_a_lenders_shapes_refute_its_names(tmp_path):
    put(tmp_path, {"other.pt": {name: torch.ones(3, 2) for name in "qkvo"}})
    with pytest.raises(OptionError, match=r"q has shape \(3, 2\)"):
        ckptreg.read(tmp_path / "optimizer.bin", param_names=tmp_path / "other.pt")
    (tmp_path / "names.json").write_text(json.dumps(["q"]))
    unused = ckptreg.read(tmp_path / "model.pt", param_names=tmp_path / "names.json")
    assert "param_names is not used" in said(unused, "warning")


def test_sorted_shards_lend_no_order_once_they_are_merged(tmp_path):
    names = [f"layers.{n}.{letter}.weight" for n in range(4) for letter in "qkvo"]
    merged = {name: torch.ones(2) for name in (*sorted(names[8:]), *sorted(names[:8]))}
    optimizer = {"state": {}, "param_groups": [{"params": list(range(16))}]}
    put(tmp_path, {"merged.pt": merged, "optimizer.pt": optimizer})
    with pytest.raises(OptionError, match="are sorted"):
        ckptreg.read(tmp_path / "optimizer.pt", param_names=tmp_path / "merged.pt")
    listed = ckptreg.read(tmp_path / "optimizer.pt", param_names=sorted(names))
    assert "alphabetical" in said(listed, "warning")


@pytest.mark.parametrize("path", [".", "model.safetensors", "./config.json", "state/..", "../in/"])
def test_the_account_does_not_depend_on_how_the_path_is_spelt(path, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(hf_folder(tmp_path / "in", {"optimizer.pt": "x", "state/a.log": "x"}))
    assert cli("inspect", path, "--json").json["left_out"] == ["optimizer.pt"]


def test_an_export_into_a_subfolder_of_the_source_can_be_repeated(tmp_path):
    source = hf_folder(tmp_path / "in", {})
    for _ in range(2):
        ckptreg.convert(source, source / "export/model.pt", dst_fmt="fsdp-full", overwrite=True)
    assert files_in(source / "export") == {"model.pt"}


def test_subfolders_are_carried_up_to_a_total(tmp_path):
    ckptreg.write(WEIGHTS, tmp_path / "in", "dcp")
    put(tmp_path / "in", {f"samples{n // 600}/{n}.txt": "x" for n in range(1200)})
    report = ckptreg.convert(tmp_path / "in", tmp_path / "out", dry_run=True)
    assert "copied as they are: samples0/ (600 B)." in said(report)
    assert "samples*/*.txt (600 of them)" in said(report, "dropped")


def test_an_old_models_chat_templates_do_not_stay_unannounced(tmp_path):
    ckptreg.write(hf_folder(tmp_path / "in", {}), tmp_path / "out")
    put(tmp_path / "out", {"additional_chat_templates/tool_use.jinja": "old"})
    (warning,) = ckptreg.write(tmp_path / "in", tmp_path / "out", overwrite=True).warnings
    assert "additional_chat_templates/tool_use.jinja" in warning


def test_an_unrelated_file_does_not_stop_a_source_whose_optimizer_was_read(template):
    state = trained()
    del state["optimizer"]["state"][3]
    ckptreg.write(state, source := template.with_name("in"), "dcp")
    put(source, {"ema.pt": state["model"]})
    ckptreg.convert(source, template.with_name("out"), like=template)
    found = ckptreg.read(template.with_name("out")).optimizer.state
    assert not found["1.bias"]["exp_avg"].read().any()
    assert torch.equal(found["0.bias"]["exp_avg"].read(), state["optimizer"]["state"][1]["exp_avg"])
