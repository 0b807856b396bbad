"""The pairs of formats to test: a few for each format, and all of them under `make deep`."""

from itertools import product

from hypothesis import settings

from ckptreg.testing.round_trip import two_way_formats
from ckptreg.testing.subjects import pairs


def format_pairs(hubs):
    names = two_way_formats()
    if settings.get_current_profile_name() == "deep":
        return list(product(names, repeat=2))
    return sorted(pairs(names, hubs))
