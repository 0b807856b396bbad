"""Ranks save to an object store together, and others load from it."""

import io
import os

import torch

import ckptreg
from tests.support.compare import arange, assert_same_tree
from tests.support.corpus_jobs import WRAPPERS, build, gathered
from tests.support.ranks import run_ranks

WEIGHTS = {"layers.0.w": arange(2000, 1000), "bias": arange(3)}


def save_and_load(environment, url):
    os.environ.update(environment)
    ckptreg.write({"model": WRAPPERS["fsdp2"](build(WEIGHTS)), "epoch": 2}, url, "fsdp-full")
    model = WRAPPERS["fsdp1"](build({k: torch.zeros_like(v) for k, v in WEIGHTS.items()}))
    return {**ckptreg.load_into(url, model), "model": gathered(model)}


def test_a_job_saves_to_s3_and_loads_from_it(server, bucket):
    ranks = run_ranks(save_and_load, 2, server.environment(), bucket.url("step.pt"))
    saved = torch.load(io.BytesIO(bucket.get("step.pt")))
    assert_same_tree([saved, *ranks], [{"model": WEIGHTS, "epoch": 2}] * 3)
