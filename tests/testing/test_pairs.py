"""Pairs of installed formats, on generated checkpoints."""

import pytest

from ckptreg.testing.properties import check_chain
from ckptreg.testing.round_trip import Subject
from ckptreg.testing.subjects import HUBS
from tests.testing.pairs import format_pairs


# test_conformance.py pairs each format with itself and with dcp.
@pytest.mark.parametrize(("first", "second"), format_pairs(HUBS))
def test_equal_bits_and_exactly_the_declared_losses(first, second):
    check_chain(0.08, Subject(first), Subject(second))
