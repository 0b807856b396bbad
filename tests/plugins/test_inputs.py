"""Each ordinary and each damaged input, in every format, through the command line."""

import json
import os
import shutil
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

import ckptreg
from ckptreg.registry import registry
from tests.support.corpus import Case

pytestmark = pytest.mark.slow


@dataclass(frozen=True)
class Sample:
    format: str
    case: str
    other_run: str
    shards: str
    made: Callable | None = None
    """What converts the case, if the corpus has none in this format."""
    single: bool = False

    def make(self, case, folder):
        if self.made:
            self.made(Case(case), folder, self.format)
        else:
            shutil.copytree(Case(case).folder / "checkpoint", folder)
        return folder


def in_shards(case, folder, fmt):
    size = case.folder.joinpath("expected.safetensors").stat().st_size // 4
    ckptreg.write(case.read(), folder, fmt, max_shard_size=size, fsync=False)


def as_it_is(case, folder, fmt):
    ckptreg.write(case.read(), folder, fmt, fsync=False)


def as_gguf(case, folder, fmt):
    ckptreg.write(case.read(), folder / "model.gguf", fmt, tensors_only=True, fsync=False)


def as_adapter(case, folder, _):
    weight = case.read().model["norm.weight"].read()
    factors = {"A": weight.reshape(2, -1), "B": weight.reshape(-1, 2).clone()}
    folder.mkdir()
    tensors = {f"base_model.model.fc.lora_{part}.weight": each for part, each in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["fc"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


LLAMAS = "fairscale-llama3-mp4", "fairscale-llama2-mp2"
SAMPLES = {
    "dcp": Sample("dcp", "dcp-fsdp2-world3", "dcp-fsdp2-tp-2x2", "*.distcp"),
    "dcp-zstd": Sample("dcp", "dcp-zstd-flat-optim", "dcp-fsdp1-torch21", "*.distcp"),
    "dcp-hf": Sample("dcp", "dcp-hf-safetensors-sharded", "", "*.safetensors"),
    "fsdp-full": Sample("fsdp-full", "full-fsdp1", "", "*.pt", single=True),
    "legacy": Sample("fsdp-full", "full-legacy-serialization", "", "*.pt", single=True),
    "dtensor": Sample("dtensor", "ranks-dtensor-fsdp2", "ranks-dtensor-fsdp2-tp", "model*.pt"),
    "sharded-tensor": Sample(
        "sharded-tensor", "ranks-shardedtensor", "ranks-fsdp1-local-flat", "model*.pt"
    ),
    "metaseq": Sample("metaseq", "metaseq-mp2-dp3", "metaseq-dp12-bf16", "*.pt"),
    "metaseq-no-part": Sample("metaseq", "metaseq-mp1-dp4-no-part", "metaseq-mp2-dp3", "*.pt"),
    "fairscale": Sample("fairscale", *LLAMAS, "*.pth"),
    "safetensors": Sample("safetensors", *LLAMAS, "*.safetensors", made=in_shards),
    "hf": Sample("hf", *LLAMAS, "*.safetensors", made=in_shards),
    "gguf": Sample("gguf", *LLAMAS, "*.gguf", made=as_gguf, single=True),
    "peft": Sample("peft", *LLAMAS, "*.safetensors", made=as_adapter, single=True),
    "orbax": Sample("orbax", *LLAMAS, "_METADATA", made=as_it_is, single=True),
    "deepspeed": Sample(
        "deepspeed", "deepspeed-zero2-bf16-w3", "deepspeed-zero3-bf16-w3", "*optim_states.pt"
    ),
    "deepspeed-universal": Sample(
        "deepspeed-universal", "deepspeed-universal-from-zero2", "", "layers.*.fc*/exp_avg.pt"
    ),
    "megatron": Sample(
        "megatron",
        "megatron-torch-dist-tp2-pp2",
        "megatron-torch-dist-dp-reshardable-tp2-dp2",
        "*_0.distcp",
    ),
    "megatron-legacy": Sample("megatron", "megatron-legacy-tp2-pp2", "", "*.pt"),
}
SHARDED = [name for name, sample in SAMPLES.items() if not sample.single]


def stored(path):
    return lambda folder, _: shutil.copytree(
        Path(__file__).parents[1] / "trainers/folders" / path, folder
    )


def in_its_own_groups(folder, fmt):
    ckptreg.write(Case("full-fsdp1").read(), folder, fmt, groups="keep", fsync=False)


def as_nemo(folder, _):
    folder.mkdir()
    (settings := folder.with_name("model_config.yaml")).write_text("sample_rate: 16000\n")
    with tarfile.open(folder / "model.nemo", "w") as tar:
        tar.add(settings, settings.name)
        tar.add(Case("full-fsdp1").entry, "model_weights.ckpt")


# The formats above hold the parts of a trainer's folder, so a trainer gets only some of the cases.
# Each has what makes its folder, and a file to damage.
TRAINERS = {
    "accelerate": (in_its_own_groups, "optimizer.bin"),
    "diffusers": (stored("diffusers/dreambooth/checkpoint-3/unet"), "*.safetensors"),
    "hf-trainer": (in_its_own_groups, "optimizer.pt"),
    "nanotron": (stored("nanotron/run"), "optimizer_pp-1*.pt"),
    "nemo": (as_nemo, "*.nemo"),
    "olmo-core": (stored("olmo_core/step2"), "rank0.pt"),
    "physicsnemo": (stored("physicsnemo/run"), "*.2.mdlus"),
    "slime": (stored("slime/run"), "optimizer/*.distcp"),
    "torchtune": (stored("torchtune/full"), "recipe_state.pt"),
    "verl": (stored("verl/fsdp"), "optim_*.pt"),
}


class RoundTrip:
    """A copy of a sample, to be changed and converted."""

    def __init__(self, sample, original, clean, scratch, cli):
        self.sample, self._clean, self._cli = sample, clean, cli
        self.folder = Path(shutil.copytree(original, scratch / "run" / "saved"))
        self.shards = sorted(self.folder.rglob(sample.shards))
        self.middle = self.shards[len(self.shards) // 2]
        (scratch / "out").mkdir()
        self._out = scratch / "out" / "all.safetensors"

    @property
    def files(self):
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def _convert(self, path):
        flags = "--to", "safetensors", "--no-fsync", "--json"
        return self._cli("convert", path or self.folder, self._out, *flags)

    def assert_clean(self, path=None):
        result = self._convert(path)
        assert result.code == 0, result.err
        assert result.json["src_fmt"] == self.sample.format
        assert self._out.read_bytes() == self._clean

    def assert_refused(self, names, causes, path=None):
        """The message has one of `names` and one of `causes`."""
        result = self._convert(path)
        assert result.code == 2, result.err
        assert result.json["kind"] != "PluginError", result.err
        assert any(name in result.err for name in names), result.err
        assert any(cause in result.err for cause in causes.split("|")), result.err
        assert not os.listdir(self._out.parent)
        return result.err


@pytest.fixture(scope="module")
def originals():
    return {}


@pytest.fixture
def trial(request, originals, tmp_path_factory, tmp_path, cli):
    sample = SAMPLES[request.param]
    if sample not in originals:
        folder = sample.make(sample.case, tmp_path_factory.mktemp("original") / "saved")
        clean = folder.with_name("clean.safetensors")
        ckptreg.convert(folder, clean, sample.format, "safetensors", fsync=False)
        originals[sample] = folder, clean.read_bytes()
    return RoundTrip(sample, *originals[sample], tmp_path, cli)


def on(names):
    return pytest.mark.parametrize("trial", names, indirect=True)


def test_every_format_has_a_sample():
    readers = [offer.item for offer in registry().readers]
    bundled = {each.name for each in readers if each.__module__.startswith("ckptreg_plugins.")}
    assert {sample.format for sample in SAMPLES.values()} | TRAINERS.keys() == bundled


def odd_folder_name(trial):
    return trial.folder.rename(trial.folder.with_name("modèle [v2] *? {a,b} 100% #1"))


def linked_folder(trial):
    (link := trial.folder.parent.with_name("newest")).symlink_to(trial.folder)
    return link


def linked_files(trial):
    (blobs := trial.folder.parent.with_name("blobs")).mkdir()
    for index, file in enumerate(trial.files):
        file.symlink_to(file.rename(blobs / str(index)))


def read_only(trial):
    for path in [*trial.folder.rglob("*"), trial.folder]:
        path.chmod(0o555 if path.is_dir() else 0o444)


def stray_files(trial):
    for file in trial.files:
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7" + bytes(60))
        file.with_name(f"{file.name}.tmp").write_bytes(file.read_bytes()[:100])
        file.with_name(f"{file.name}:Zone.Identifier").write_text("[ZoneTransfer]\r\nZoneId=3\r\n")
        for name in ".DS_Store", "train.log", "rank_0.log", "rank_1.log", "slurm-7.out":
            file.with_name(name).write_text("DTensor step 3\n")


def parent_folder(trial):
    (trial.folder.parent / "train.log").touch()
    return trial.folder.parent


def one_shard(trial):
    return trial.middle


def trailing_slash(trial):
    return f"{trial.folder}/"


def windows_text(trial):
    for file in trial.files:
        if file.suffix in (".json", ".txt", ".chk") or file.name.startswith("latest"):
            text = file.read_text()
            text = json.dumps(json.loads(text), indent=1) if file.suffix == ".json" else text
            file.write_text(text.rstrip() + "\n", "utf-8-sig", newline="\r\n")


def upper_case_extensions(trial):
    for file in trial.files:
        file.rename(file.with_suffix(file.suffix.upper()))


def upper_case_names(trial):
    for file in trial.files:
        file.rename(file.with_name(file.name.upper()))


@on(SAMPLES)
@pytest.mark.parametrize(
    "change",
    [
        odd_folder_name,
        linked_folder,
        linked_files,
        read_only,
        stray_files,
        parent_folder,
        one_shard,
        trailing_slash,
        windows_text,
        upper_case_extensions,
        upper_case_names,
    ],
)
def test_ordinary_input_gives_the_clean_result(trial, change):
    trial.assert_clean(change(trial))


@on(["deepspeed-universal"])
def test_the_optimizers_own_file_stands_for_a_universal_checkpoint(trial):
    trial.assert_clean(next(trial.folder.rglob("optimizer_state.pt")))


# In the other formats, metadata or the producer's loader fixes the extension.
@on(["fsdp-full", "dtensor", "sharded-tensor", "metaseq", "metaseq-no-part", "fairscale"])
@pytest.mark.parametrize("extension", [".pt", ".pth", ".bin", ".ckpt"])
def test_another_extension_gives_the_clean_result(trial, extension):
    for file in list(trial.folder.glob("*.pt*")):
        file.rename(file.with_suffix(extension))
    trial.assert_clean()


@on(SAMPLES)
def test_several_checkpoints_in_one_folder_are_listed(trial):
    shutil.copytree(trial.folder, trial.folder.with_name("second"))
    assert "second" in trial.assert_refused(["saved"], "one of", trial.folder.parent)


@on(["dcp"])
def test_overwrite_does_not_take_a_parent_folder_for_its_checkpoint(trial, cli):
    before = sorted(trial.files)
    assert (
        cli(
            "convert",
            Case("full-fsdp1").entry,
            trial.folder.parent,
            "--to",
            "safetensors",
            "--overwrite",
        ).code
        == 2
    )
    assert sorted(trial.files) == before


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
PAGE = b"<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>\n"
DAMAGE = {
    "short": (lambda file: os.truncate(file, file.stat().st_size * 3 // 4), "cut short"),
    "empty": (lambda file: os.truncate(file, 0), "is empty"),
    "lfs": (lambda file: file.write_bytes(POINTER), "Git LFS pointer"),
    "html": (lambda file: file.write_bytes(PAGE), "HTML"),
    "long html": (lambda file: file.write_bytes(PAGE + b" " * 500_000), "HTML"),
    "dangling": (lambda file: (file.unlink(), file.symlink_to("gone")), "is a link to gone"),
}


@on(SAMPLES)
@pytest.mark.parametrize("which", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_with_the_cause(trial, damage, which):
    spoil, cause = DAMAGE[damage]
    spoil(file := trial.shards[which])
    trial.assert_refused([str(file)], cause)


@pytest.fixture
def step(request, tmp_path):
    make, pattern = TRAINERS[request.param]
    (folder := tmp_path / "run/saved").parent.mkdir()
    make(folder, request.param)
    files = [path for path in folder.rglob("*") if path.is_file()]
    return SimpleNamespace(
        format=request.param, folder=folder, files=files, part=max(folder.rglob(pattern))
    )


def entry(folder):
    return next(folder.glob("model.nemo"), folder)


@pytest.mark.parametrize("step", TRAINERS, indirect=True)
def test_a_trainers_folder_may_have_litter_links_and_an_odd_name(step, cli):
    clean = cli("digest", entry(step.folder))
    assert clean.code == 0, clean.err
    stray_files(step)
    linked_files(step)
    moved = entry(odd_folder_name(step))
    assert ckptreg.read(moved).origin.format == step.format
    assert cli("digest", moved).out.split()[0] == clean.out.split()[0]


@pytest.mark.parametrize("step", TRAINERS, indirect=True)
@pytest.mark.parametrize("damage", ["short", "empty"])
def test_a_trainers_damaged_file_is_named_with_the_cause(step, damage, cli, tmp_path):
    spoil, cause = DAMAGE[damage]
    spoil(step.part)
    result = cli("convert", entry(step.folder), tmp_path / "out", "--to", "dtensor", "--json")
    assert (result.code, result.json["kind"]) == (2, "DamagedError"), result.err
    assert step.part.name in result.err
    assert cause in result.err
    assert not (tmp_path / "out").exists()


@on(SHARDED)
@pytest.mark.parametrize("which", [1, -1], ids=["middle", "last"])
def test_a_missing_rank_is_named(trial, which):
    (file := trial.shards[which]).unlink()
    trial.assert_refused([file.name], "lacks|No such file")


@on(["dcp", "dcp-zstd", "megatron"])
def test_missing_metadata_is_named(trial):
    next(trial.folder.rglob(".metadata")).unlink()
    trial.assert_refused([".metadata"], "has no")


FOREIGN = "another|copy|copied|repeats|corrupt|cut short|not from one|same|promises|lacks|has shape"


@on(SHARDED)
@pytest.mark.parametrize("pair", [(0, 1), (-2, -1)], ids=["first", "last"])
def test_a_shard_duplicated_over_another_is_refused(trial, pair):
    original, lost = (trial.shards[index] for index in pair)
    shutil.copyfile(original, lost)
    trial.assert_refused([lost.parent.name if lost.name == original.name else lost.name], FOREIGN)


def with_shard_of_another_run(trial, scratch):
    other = trial.sample.make(trial.sample.other_run, scratch / "other")
    return shutil.copyfile(sorted(other.rglob(trial.sample.shards))[1], trial.shards[1])


@on([name for name, sample in SAMPLES.items() if sample.other_run and not sample.made])
def test_a_shard_from_another_run_is_refused(trial, tmp_path):
    trial.assert_refused([with_shard_of_another_run(trial, tmp_path).name], FOREIGN)


@on(["safetensors", "hf"])
def test_a_shard_that_only_the_index_total_shows_to_be_foreign_is_a_warning(trial, tmp_path):
    assert not [note for note in ckptreg.read(trial.folder).notes if note.kind == "warning"]
    with_shard_of_another_run(trial, tmp_path)
    assert any("another run" in note.message for note in ckptreg.read(trial.folder).notes)


def exchange(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


@on(["fairscale"])
def test_ranks_that_changed_places_are_refused(trial):
    exchange(*trial.shards[1:3])
    trial.assert_refused([str(trial.shards[1])], "was saved as consolidated.02.pth")


@on(["metaseq"])
@pytest.mark.parametrize("shards", [[1], [0, 1, 2]])
def test_model_parts_that_changed_places_are_refused(trial, shards):
    for shard in shards:
        exchange(trial.shards[shard], trial.shards[3 + shard])
    ours, theirs = trial.shards[shards[0]], trial.shards[3 + shards[0]]
    trial.assert_refused([str(ours)], f"was saved as {theirs.name}")


@on(["metaseq"])
def test_files_that_all_got_new_names_give_the_clean_result(trial):
    for file in trial.shards:
        file.rename(file.with_name(file.name.replace("checkpoint_last", "best")))
    trial.assert_clean()
