"""Fixtures for the S3 server. A `conftest.py` imports the ones that its folder needs."""

import os

import fsspec.config
import pytest

from ckptreg.storage import client
from tests.support.s3_proxy import proxy_before
from tests.support.s3_server import MISSING, find_weed, s3_server


@pytest.fixture(scope="session")
def server():
    if not find_weed():
        required = os.environ.get("CI") or os.environ.get("CKPTREG_WEED")
        (pytest.fail if required else pytest.skip)(MISSING)
    with s3_server() as running:
        yield running


@pytest.fixture
def proxy(server, monkeypatch):
    """The only way to a store for this process and its children. Retries do not wait long."""
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.002)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    with proxy_before(server.port) as running:
        for name, value in server.environment(running.endpoint).items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def bucket(server, proxy):
    return server.new_bucket()
