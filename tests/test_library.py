"""What a Python caller meets: the version, errors, logging, dtypes and printing."""

import logging
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import ckptreg
from ckptreg import extras
from ckptreg.storage.local import explained
from ckptreg.storage.location import Location
from ckptreg.tensor import DTYPES

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
LOSS = "fairscale cannot hold the extra state: <b>\\x1b."


@pytest.fixture
def state():
    model = {"w": torch.ones(2, 3)}
    return ckptreg.Checkpoint.from_state_dict({"model": model, "<b>\x1b": 1})


def test_version():
    assert ckptreg.__version__ == PROJECT["version"]


@pytest.mark.parametrize(
    ("kind", "builtin"),
    [
        (ckptreg.NotFoundError, FileNotFoundError),
        (ckptreg.DamagedError, ValueError),
        (ckptreg.OptionError, ValueError),
        (ckptreg.UnsupportedError, NotImplementedError),
        (ckptreg.DestinationError, OSError),
        (ckptreg.StorageError, OSError),
    ],
)
def test_errors_derive_from_builtins_and_are_not_taken_for_the_systems(kind, builtin):
    with pytest.raises(builtin, match=r"^Why\.$") as raised, explained("read", "a"):
        raise kind("Why.")
    assert type(raised.value) is kind


def test_a_fault_of_a_file_is_not_taken_for_one_of_its_json(tmp_path):
    (tmp_path / "a.json").write_bytes(b"\x80abc")
    with pytest.raises(ckptreg.DamagedError, match="is not text") as raised:
        Location.of(tmp_path / "a.json").read_json()
    assert "JSON" not in str(raised.value)


def test_an_existing_destination_is_a_file_exists_error(state, tmp_path):
    ckptreg.write(state, tmp_path / "out", "dcp")
    with pytest.raises(FileExistsError, match="Pass overwrite=True") as raised:
        ckptreg.write(state, tmp_path / "out", "dcp")
    assert isinstance(raised.value, ckptreg.DestinationError)


def test_a_loss_is_logged_for_a_python_caller_only(state, cli, caplog, tmp_path):
    ckptreg.write(state, tmp_path / "in.pt", "fsdp-full")
    with caplog.at_level(logging.DEBUG, "ckptreg"):
        ckptreg.write(state, tmp_path / "a", "fairscale", names="keep")
    advice = 'transforms.drop("extra") accepts that loss.'
    assert ("ckptreg", logging.WARNING, f"{LOSS} {advice}") in caplog.record_tuples
    assert {record.levelname for record in caplog.records} == {"DEBUG", "INFO", "WARNING"}
    caplog.clear()
    result = cli(
        "convert", tmp_path / "in.pt", tmp_path / "b", "--to", "fairscale", "-w", "names=keep"
    )
    assert (result.err.count(LOSS), caplog.messages) == (1, [])


def test_dtypes_equal_torchs():
    for name, ours in DTYPES.items():
        assert [other for other in DTYPES if ours == getattr(torch, other)] == [name]
        assert ours in (getattr(torch, name),)
        assert ours not in (None, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "d = {ours: 1}; assert ours != 4 and 'torch' not in sys.modules; import torch; d[ours]",
        "import torch; {torch.float32: 1}[ours]; {ours: 1}[torch.float32]",
    ],
)
def test_a_dtypes_hash_never_changes_and_needs_no_torch(code):
    start = "import sys; from ckptreg.tensor import DTYPES; ours = DTYPES['float32']; "
    assert subprocess.run([sys.executable, "-c", start + code]).returncode == 0


def test_printing(state, tmp_path):
    assert str(state).splitlines() == [
        "<Checkpoint: 1 model tensors, no optimizer>",
        "  model  6 elements, 24 B of float32",
        "         w: float32 [2, 3]",
        "  extra  <b>\\x1b",
    ]
    report = ckptreg.write(state, tmp_path / "a", "fairscale", names="keep")
    assert repr(report).startswith(f"<Report: wrote '{tmp_path}/a' (fairscale), 1 tensors, ")
    assert f"dropped  {LOSS}" in str(report)
    assert all("&lt;b&gt;" in each._repr_html_() for each in (state, report))


def test_the_install_line_names_the_extras_packages_and_this_python(monkeypatch):
    for extra, packages in extras.EXTRAS.items():
        assert list(packages) == PROJECT["optional-dependencies"][extra]
    pip = [sys.executable, "-m", "pip", "install", "s3fs>=2024.2"]
    assert shlex.split(extras.install_line("s3")) == pip
    monkeypatch.setitem(sys.modules, "pip", None)
    assert extras.install_line("s3").startswith("uv pip install --python ")
