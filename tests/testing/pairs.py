"""The pairs of formats to test: a few for each format, and all of them under `make deep`."""

from itertools import product

from hypothesis import settings

from ckptreg.testing.round_trip import two_way_formats
from ckptreg.testing.subjects import pairs

REGROUPING = ["olmo-core", "slime", "torchtune", "verl"]
LIMITED = sorted(["diffusers", "nanotron", "nemo", "peft", *REGROUPING])
"""The formats that take no generated checkpoints. test_selftest.py checks the list."""
TRAINERS = sorted(["accelerate", "hf-trainer", "physicsnemo", *REGROUPING])
"""Other formats hold their parts, so they get fewer examples and partners."""
FORMATS = [name for name in two_way_formats() if name not in LIMITED + TRAINERS]


def is_deep():
    return settings.get_current_profile_name() == "deep"


def format_pairs(hubs):
    return list(product(FORMATS, repeat=2)) if is_deep() else sorted(pairs(FORMATS, hubs))
