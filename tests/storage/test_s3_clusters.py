"""From store to store, on torchrun and on Ray."""

import subprocess
import sys

import pytest
import torch

from tests.support.clusters import ray_cluster, torchrun_agents
from tests.support.compare import arange
from tests.support.s3_server import KEY, SECRET
from tests.support.stores import local_files

OPTIONS = ["--to", "dcp", "--layout", "dp=2", "--max-memory", "8M", "--verify"]


@pytest.fixture
def expected(bucket, tmp_path, cli):
    torch.save({"big": arange(3 << 20), "small": arange(64, 64)}, tmp_path / "in.pt")
    bucket.upload(tmp_path / "in.pt", "in.pt")
    assert cli("convert", tmp_path / "in.pt", tmp_path / "out", *OPTIONS).code == 0
    return local_files(tmp_path / "out")


def test_torchrun_ranks_use_the_credentials_of_their_own_command(bucket, expected, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the one in the URL")
    root = f"s3://{KEY}:{SECRET}@{bucket.name}"
    with torchrun_agents("convert", f"{root}/in.pt", f"{root}/out", *OPTIONS) as agents:
        said = [agent.communicate(timeout=200) for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], said
    assert SECRET not in str(said)
    assert bucket.files("out") == expected
    assert not bucket.unfinished_uploads()


def test_ray_workers_use_the_credentials_of_their_environment(bucket, expected):
    arguments = [bucket.url("in.pt"), bucket.url("out"), *OPTIONS, "--executor", "ray"]
    with ray_cluster() as (_, environment):
        command = [sys.executable, "-m", "ckptreg", "convert", *arguments]
        subprocess.run(command, env=environment, check=True, timeout=200)
    assert bucket.files("out") == expected
    assert not bucket.unfinished_uploads()
