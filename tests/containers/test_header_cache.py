"""An archive that is opened by comparison gives what parsing it would."""

import io

import pytest
import torch

from ckptreg.containers.header_cache import CachedHeader
from ckptreg.containers.torch_save import load_torch_save
from ckptreg.errors import CkptregError
from ckptreg.tensor.source import Memory
from tests.support.compare import arange, assert_same_tree


def saved(tensor):
    torch.save(tensor, stream := io.BytesIO())
    return stream.getvalue()


@pytest.fixture
def header():
    first = Memory(saved(arange(3, 3)))
    return CachedHeader.of(first, load_torch_save(first))


def test_other_values_are_read_with_their_own_checksum(header):
    other = Memory(saved(-arange(3, 3)))
    tensor = header.open(other)
    assert tensor == load_torch_save(other)
    assert_same_tree(tensor.read(), -arange(3, 3))


@pytest.mark.parametrize(
    "other", [arange(3, 3).t(), arange(3, 3).int(), torch._neg_view(arange(3, 3))]
)
def test_another_header_does_not_match(header, other):
    assert header.open(Memory(saved(other))) is None


def test_no_changed_byte_makes_it_disagree_with_the_parser(header):
    data = saved(arange(3, 3))
    for at in range(len(data)):
        damaged = Memory(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        if tensor := header.open(damaged):
            try:
                assert tensor == load_torch_save(damaged)
            except CkptregError as error:  # the checksum of a record that is known to be whole
                assert "CRC32" in str(error)  # noqa: PT017


def test_an_archive_gives_its_data_only_if_it_opens_and_has_that_data(header):
    data, values = saved(-arange(3, 3)), (-arange(3, 3)).numpy().tobytes()
    assert header.checked_data(data) == values
    for at in range(len(data)):
        damaged = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        if found := header.checked_data(damaged):
            assert found == header.open(Memory(damaged)).tobytes() == values
