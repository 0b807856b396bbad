"""Runs of records in a `.metadata` give what the unpickler alone gives."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings, strategies as st
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

import ckptreg
from ckptreg.checkpoint import Size, trees
from ckptreg.containers.dcp_runs import CHUNK, INDEX, STORAGE_INFO, Places, load_metadata
from ckptreg.containers.unpickler import loads
from ckptreg.errors import DamagedError
from ckptreg.tensor import Box, Tensor
from tests.support.compare import assert_same_tree

EDGES = [0, 75, 148, 255, 256, 65535, 65536, 2**31 - 1, 2**31, 2**39 - 1, 2**39, 2**47, -1]
NUMBERS = st.sampled_from(EDGES) | st.integers(0, 2**40)
KEYS = st.text("aK.", max_size=4) | st.sampled_from(["index", "chunks", "Δ", "\x94", "k" * 300])


@st.composite
def pickles(draw):
    """Metadata whose equal texts and sizes are one object in some places, and several in others."""
    random, sizes = draw(st.randoms(use_true_random=True)), {}
    numbers = draw(st.lists(NUMBERS, min_size=1, max_size=6))

    def text(value):
        return value if random.random() < 0.5 else value.encode().decode()

    def size(ndim):
        made = torch.Size(random.choices(numbers, k=ndim))
        return sizes.setdefault(made, made) if shares_sizes and random.random() < 0.5 else made

    shares_sizes, entries, places = draw(st.booleans()), {}, {}
    for key in draw(st.lists(KEYS, min_size=1, max_size=9, unique=True)):
        ndim, count = random.randint(0, 5), random.choice([0, 1, 2, 5, 9])
        chunks = [md.ChunkStorageMetadata(size(ndim), size(ndim)) for _ in range(count)]
        entry = md.TensorStorageMetadata(md.TensorProperties(), size(ndim), chunks)
        earlier = [each for each in entries.values() if hasattr(each, "chunks")]
        if earlier and random.random() < 0.6:  # a tensor that is cut as another is
            chunks = (entry := copy.deepcopy(earlier[-1])).chunks
        entries[key] = entry if chunks else md.BytesStorageMetadata()
        indices = [md.MetadataIndex(text(key), c.offsets, n) for n, c in enumerate(chunks)]
        for index in indices or [md.MetadataIndex(text(key))]:
            path = text(random.choice(["__0_0.distcp", "__1_0.distcp"]))
            zstd = ["stream.zstd/1"] if random.random() < 0.1 else None
            places[index] = _StorageInfo(path, *random.choices(numbers, k=2), zstd)
    # The padding moves the start of the second frame to anywhere among the records.
    padded = {"p" * draw(st.integers(62_000, 65_535)): md.BytesStorageMetadata(), **entries}
    metadata = md.Metadata(padded, {key: (key,) for key in entries}, places)
    if draw(st.booleans()):  # as Megatron's plans do, it refers to objects that came before
        metadata.plans = random.choice([list(places), chunks, chunks[-1:]])
    return pickle.dumps(metadata, draw(st.sampled_from([2, 4, 4, 4, 5])))


def contents(metadata):
    """The chunks and the places as plain rows, and every other attribute as it is."""
    state = dict(metadata.state)
    chunks = {
        key: [
            tuple(chunk if type(chunk) is Box else map(tuple, chunk.state.values()))
            for chunk in entry.attributes.get("chunks", ())
        ]
        for key, entry in state.pop("state_dict_metadata").items()
    }
    places = []
    for index, place in state.pop("storage_data").items():
        if type(index) is Places:
            columns = index.keys, index.offsets, index.paths, index.starts, index.lengths
            places += zip(*columns, strict=True)
        else:
            assert (index.maker, place.maker) == (INDEX, STORAGE_INFO)
            places.append((index.state["fqn"], index.state.get("offset"), *place.state.values()))
    return chunks, places, state


def as_records(node):
    """A list of chunks is one object wherever the pickle has it, so a plan may hold its boxes."""
    if type(node) is Box:
        return CHUNK.instance({"offsets": Size(node.offsets), "sizes": Size(node.sizes)})
    return node


@settings(max_examples=3 * settings().max_examples)
@given(pickles())
def test_any_metadata_is_read_as_the_unpickler_reads_it(data):
    *ours, rest = contents(load_metadata(data, "m"))
    *expected, expected_rest = contents(loads(data, "m")[0])
    assert ours == expected
    assert trees.same(trees.map_leaves(rest, as_records), expected_rest)


@pytest.fixture(params=["torch", "ckptreg"])
def folder(request, tmp_path):
    """Three tensors of 50 chunks, with the metadata as that program pickles it."""
    model = {
        f"w{n}": Tensor.from_bytes(bytes(range(n, 100 + n)), "uint8", (50, 2)) for n in range(3)
    }
    ckptreg.write(ckptreg.Checkpoint(model), tmp_path, "dcp", layout="dp=50", fsync=False)
    if request.param == "torch":
        file = tmp_path / ".metadata"
        file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes())))
    return tmp_path


def test_all_but_the_first_records_are_read_in_runs(folder):
    state = load_metadata((folder / ".metadata").read_bytes(), "m").state
    chunks = [c for entry in state["state_dict_metadata"].values() for c in entry.state["chunks"]]
    assert sum(type(chunk) is Box for chunk in chunks) >= 148
    assert sum(len(run.keys) for run in state["storage_data"] if type(run) is Places) >= 148
    assert ckptreg.read(folder).model["w2"].tobytes() == bytes(range(2, 102))


def test_tensors_that_are_cut_alike_share_an_entry(tmp_path):
    state = {f"w{n}": torch.full((3, 2 + n % 2), n) for n in range(20)}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    saved = load_metadata((tmp_path / ".metadata").read_bytes(), "m").state
    assert len(set(saved["state_dict_metadata"].values())) <= 4
    assert_same_tree(dict(ckptreg.read(tmp_path).to_state_dict()), state)


@pytest.mark.slow
def test_a_changed_byte_in_a_run_is_never_read_otherwise(folder):
    data = (folder / ".metadata").read_bytes()
    for at in range(len(data) // 10, len(data), 101):
        changed = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        try:
            expected = contents(loads(changed, "m")[0])[:2]
        except (DamagedError, AssertionError, AttributeError, KeyError, TypeError):
            continue
        assert trees.same(contents(load_metadata(changed, "m"))[:2], expected)


def test_an_item_past_the_end_of_its_file_is_refused_wherever_it_is_listed(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    list(metadata.storage_data.values())[70].offset = 1 << 20
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(DamagedError, match=r"__20_0\.distcp is cut short"):
        ckptreg.read(folder)
