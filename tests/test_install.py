"""What users install: the wheel, and the repository through git."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support import judges
from tests.support.compare import assert_same_tree
from tests.support.corpus import Case

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
PACKAGES = ["ckptreg", "plugins/ckptreg_plugins"]


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The folder that ckptreg is installed in, and the tree that it was installed from."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
        tree, (requirement,) = ROOT, folder.glob("*.whl")
    else:  # pip takes the last commit, whatever the working tree holds
        tree, requirement = folder / "clone", f"git+{ROOT.as_uri()}"
        subprocess.run(["git", "clone", "--quiet", ROOT, tree], check=True)
    site = folder / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, requirement], check=True)
    return site, tree


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {f.relative_to(folder): f.read_bytes() for f in files if "__pycache__" not in f.parts}


def test_every_file_and_entry_point_is_installed(installed):
    """The development install would stand in for a missing entry point in any command."""
    site, tree = installed
    for package in PACKAGES:
        found, expected = files_in(site / Path(package).name), files_in(tree / package)
        assert Path("py.typed") in found
        assert [name for name in found | expected if found.get(name) != expected.get(name)] == []
    (distribution,) = distributions(path=[str(site)])
    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    for group, expected in project["entry-points"].items():
        assert {p.name: p.value for p in distribution.entry_points.select(group=group)} == expected


def test_an_installed_copy_converts(installed, tmp_path):
    site, _ = installed

    def run(*command, code=0):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE)
        assert done.returncode == code
        return done.stdout.decode()

    where = "import ckptreg as a, ckptreg_plugins as b; print(a.__file__, b.__file__)"
    assert run(sys.executable, "-c", where).count(str(site)) == 2
    case, ckptreg = Case("dcp-fsdp2-tp-2x2"), site / "bin/ckptreg"
    run(ckptreg, "convert", case.entry, "out.pt", "--to", "fsdp-full")
    full = judges.load_full(tmp_path / "out.pt")
    assert_same_tree(full, judges.load_dcp(case.entry))

    assert "pairs passed" in run(ckptreg, "selftest", "safetensors", "--examples", "5")

    flags = "--to", "safetensors", "--drop", "optimizer", "--drop", "extra"
    run(ckptreg, "convert", "out.pt", "weights", *flags)
    weights = {f"model/{k}": v for k, v in judges.load_safetensors(tmp_path / "weights").items()}
    assert_same_tree(weights, {k: v for k, v in case.expected().items() if k.startswith("model/")})

    changed = torch.load(tmp_path / "out.pt", weights_only=True)
    changed["model"]["layers.0.w1.weight"][1, 2] += 1
    torch.save(changed, tmp_path / "changed.pt")
    result = json.loads(run(ckptreg, "diff", case.entry, "changed.pt", "--json", code=1))
    found = [(each["key"], each["count"]) for each in result["differences"]]
    assert found == [("model/layers.0.w1.weight", 1)]


def losses_on_one_process():
    """The demo's training, with no ranks and no checkpoint."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 50), nn.GELU(), nn.Linear(50, 16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for step in range(8):
        batch = torch.randn(12, 16, generator=torch.Generator().manual_seed(step))
        loss = (model(batch) - batch.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def test_the_demo_resumes_with_the_same_losses():
    demo = ROOT / "docs/examples/resume_on_other_ranks.py"
    printed = subprocess.check_output([sys.executable, demo], text=True)
    assert "The losses agree." in printed
    rows = re.findall(r"^ +(\d) +([\d.]+) +([\d.]+)$", printed, re.MULTILINE)
    steps, unbroken, resumed = (list(map(float, column)) for column in zip(*rows, strict=True))
    expected = pytest.approx(list(losses_on_one_process())[4:], rel=1e-4)
    assert (steps, unbroken, resumed) == ([4, 5, 6, 7], expected, expected)
