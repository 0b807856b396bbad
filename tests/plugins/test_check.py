"""What `check` learns from the formats' own readers."""

import hashlib
import shutil

import pytest
from attrs import evolve

import ckptreg
from ckptreg import Tensor
from tests.support.corpus import Case


def test_a_checklist_shows_a_changed_file_that_has_no_other_fault(tmp_path, cli):
    folder = shutil.copytree(Case("fairscale-llama2-mp2").entry, tmp_path / "a")
    files = [*folder.glob("consolidated.*"), folder / "params.json"]
    lines = [f"{hashlib.md5(file.read_bytes()).hexdigest()}  {file.name}\r\n" for file in files]
    (folder / "checklist.chk").write_text("".join(lines))
    assert cli("check", folder).code == 0

    second = folder / "consolidated.01.pth"
    second.write_bytes(second.read_bytes().replace(b"ZZZZ", b"YYYY", 1))  # padding in the zip
    (folder / "params.json").write_text((folder / "params.json").read_text() + " ")
    result = cli("check", folder)
    assert result.code == 1
    for name in "consolidated.01.pth", "params.json":
        assert f"{name} is not the file that checklist.chk lists" in result.out


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("ranks-dtensor-fsdp2", "optim*rank_1.pt"),
        ("ranks-shardedtensor", "optim*rank_1.pt"),
        ("metaseq-mp1-dp4-no-part", "*shard1.pt"),
        ("deepspeed-zero2-bf16-w3", "*/*rank_1_*optim_states.pt"),
        ("deepspeed-zero3-bf16-w3", "*/*rank_1_*optim_states.pt"),
    ],
)
def test_a_shard_of_another_step_is_a_fault(tmp_path, name, pattern):
    now = Case(name).read()

    def later(step):
        number = step.item() + 1 if isinstance(step, Tensor) else step + 1
        return Tensor.from_bytes(bytes([int(number)]), "uint8", ()).cast("fp32")

    state = {k: {**slots, "step": later(slots["step"])} for k, slots in now.optimizer.state.items()}
    ckptreg.write(now, tmp_path / "now")
    ckptreg.write(evolve(now, optimizer=evolve(now.optimizer, state=state)), tmp_path / "later")
    assert ckptreg.check(tmp_path / "now").faults == ()
    (ours,), (theirs,) = ((tmp_path / folder).glob(pattern) for folder in ("now", "later"))
    shutil.copy(theirs, ours)
    assert "step" in ckptreg.check(tmp_path / "now").faults[0].message.replace(str(tmp_path), "")
