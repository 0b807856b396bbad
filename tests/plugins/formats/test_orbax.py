"""Orbax's stores, written by TensorStore as Orbax calls it: large, damaged and unusual ones."""

import json
import sys
import tracemalloc

import numpy as np
import pytest

import ckptreg
from ckptreg import transforms
from ckptreg.errors import CkptregError, DamagedError, UnsupportedError
from ckptreg.toolkit import Checkpoint, Tensor
from ckptreg_plugins.formats.orbax.chunks import Chunk
from ckptreg_plugins.formats.orbax.spill import SPILL

pytestmark = pytest.mark.slow

NAME = "params.fc.kernel"
VALUES = np.random.default_rng(0).normal(size=(50, 60)).astype("f4")


def save(folder, values=VALUES, chunks=(20, 32), *, zarr3=False, ocdbt=False, inner=None):
    """Write one array. With OCDBT, two processes write half each, and their stores are merged."""
    import tensorstore as ts

    spec = {"driver": "zarr", "metadata": {"chunks": chunks, "compressor": {"id": "zstd"}}}
    if zarr3:
        codec = {"chunk_shape": inner or chunks, "codecs": ["bytes", "zstd"]}
        metadata = {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "codecs": [{"name": "sharding_indexed", "configuration": codec}],
        }
        spec = {"driver": "zarr3", "metadata": metadata}
    # Such small nodes give a B-tree of several levels.
    top = {
        "driver": "ocdbt",
        "base": f"file://{folder}/",
        "config": {"max_decoded_node_bytes": 200},
    }
    for process, rows in enumerate([slice(chunks[0]), slice(chunks[0], len(values))]):
        own = {**top, "base": f"file://{folder}/ocdbt.process_{process}/"}
        store = {**own, "path": NAME} if ocdbt else f"file://{folder}/{NAME}"
        kind = {"dtype": values.dtype, "shape": values.shape, "create": True, "open": True}
        ts.open({**spec, "kvstore": store}, **kind).result()[rows] = values[rows]
        if ocdbt:
            context, merge = ts.Context(), ts.Transaction(atomic=True)
            ours, merged = (ts.KvStore.open(s, context=context).result() for s in (own, top))
            ours.experimental_copy_range_to(merged.with_transaction(merge)).result()
            merge.commit_sync()
    entry = {
        "key_metadata": [{"key": key, "key_type": 2} for key in NAME.split(".")],
        "value_metadata": {"value_type": "jax.Array", "skip_deserialize": False},
    }
    flags = {"use_ocdbt": ocdbt, "use_zarr3": zarr3, "store_array_data_equal_to_fill_value": True}
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": {"": entry}, **flags}))
    return folder


def edit(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def kernel(folder, **options):
    return ckptreg.read(folder, **options).model["fc.kernel"].tobytes()


@pytest.mark.parametrize("zarr3", [False, True])
def test_several_processes_and_uneven_chunks(tmp_path, zarr3):
    assert kernel(save(tmp_path, zarr3=zarr3, ocdbt=True, inner=(10, 16))) == VALUES.tobytes()


@pytest.mark.parametrize("names", ["keep", "torch"])
def test_large_chunks_are_decoded_once_in_little_memory(tmp_path, monkeypatch, names):
    values = np.arange(4096 * 2048, dtype="i4").reshape(4096, 2048)
    source = ckptreg.read(save(tmp_path / "in", values, (4096, 1024)))
    decoded, pages = [], Chunk._pages
    monkeypatch.setattr(Chunk, "_pages", lambda chunk: decoded.append(chunk) or pages(chunk))
    out, options = tmp_path / "out.safetensors", {"names": names}
    tracemalloc.start()
    try:
        ckptreg.convert(
            source, out, None, "safetensors", dst_options=options, max_memory="8M", jobs=2
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes * 0.75
    assert len(decoded) == 2
    assert not any(chunk in SPILL._chunks for chunk in decoded)
    (found,) = ckptreg.read(out).model.values()
    assert found.tobytes() == (values if names == "keep" else values.T).tobytes()


def test_inspect_decodes_no_chunk(tmp_path, monkeypatch, cli):
    monkeypatch.delattr(Chunk, "_encoded")
    assert "fc.kernel" in cli("inspect", save(tmp_path, zarr3=True), "--tensors").out


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "halved": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "ocdbt"])
def test_a_damaged_chunk_names_its_array(tmp_path, kind, damage):
    source = save(tmp_path / "in", zarr3=kind == "zarr3", ocdbt=kind == "ocdbt")
    pattern = {"zarr2": "*/0.1", "zarr3": "*/c/0/1", "ocdbt": "ocdbt.process_1/d/*"}[kind]
    DAMAGE[damage](max(source.glob(pattern), key=lambda file: file.stat().st_size))
    with pytest.raises(CkptregError, match=f"array {NAME}"):
        ckptreg.convert(source, tmp_path / "out", dst_fmt="safetensors")
    assert not (tmp_path / "out").exists()


def test_only_an_old_save_may_lack_chunks_and_only_on_request(tmp_path):
    (save(tmp_path) / NAME / "0.0").unlink()
    with pytest.raises(DamagedError, match=r"lacks its chunk 0\.0\.(?! The Orbax)"):
        kernel(tmp_path, absent_chunks="zeros")
    edit(tmp_path / "_METADATA", store_array_data_equal_to_fill_value=False)
    with pytest.raises(DamagedError, match='absent_chunks="zeros"'):
        kernel(tmp_path)
    expected = VALUES.copy()
    expected[:20, :32] = 0
    assert kernel(tmp_path, absent_chunks="zeros") == expected.tobytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [1 << 40, 60]}, "chunks"),
        ({"shape": [1 << 20] * 2, "chunks": [1 << 20] * 2}, "cut short"),
        ({"chunks": [0, 1]}, "no shape"),
        ({"dtype": "int4"}, "dtype 'int4'"),
        ({"compressor": {"id": "blosc"}}, "blosc"),
        ({"dimension_separator": "/../"}, "separator"),
    ],
)
def test_an_unfit_header_is_refused(tmp_path, changes, message):
    edit(save(tmp_path) / NAME / ".zarray", **changes)
    with pytest.raises(CkptregError, match=message):
        ckptreg.read(tmp_path)


def test_a_name_cannot_lead_outside(tmp_path):
    source = save(tmp_path / "in")
    (source / NAME).rename(tmp_path / NAME)
    metadata = source / "_METADATA"
    metadata.write_text(metadata.read_text().replace('"params"', '"../params"'))
    with pytest.raises(DamagedError, match="outside itself"):
        ckptreg.read(source)


def test_a_step_that_was_never_committed_is_refused(tmp_path):
    for step in ("1.orbax-checkpoint-tmp", "2"):
        save(tmp_path / step / "state")
        (tmp_path / step / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
        for path in (tmp_path / step, tmp_path / step / "state"):
            with pytest.raises(DamagedError, match="never committed"):
                ckptreg.read(path)
    (tmp_path / "2/commit_success.txt").write_text("Committed.")
    assert kernel(tmp_path / "2") == VALUES.tobytes()


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    save(tmp_path, ocdbt=True)
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(UnsupportedError, match=r"orbax extra.*pip install 'tensorstore"):
        ckptreg.read(tmp_path)


def test_overwriting_removes_the_old_store(tmp_path):
    out = save(tmp_path / "out", ocdbt=True)
    changes = [transforms.rename({"fc": "head"})]
    ckptreg.convert(save(tmp_path / "in"), out, transforms=changes, overwrite=True)
    assert list(ckptreg.read(out).model) == ["head.kernel"]
    assert not [
        file for file in out.rglob("*") if file.is_file() and "ocdbt" in str(file.relative_to(out))
    ]


def test_flax_refuses_a_kernel_that_may_be_scanned(tmp_path):
    model = {"layers.kernel": Tensor.zeros("float32", (2, 4, 4))}
    with pytest.raises(UnsupportedError, match="scanned layers"):
        ckptreg.convert(
            Checkpoint(model), tmp_path / "out", None, "dcp", dst_options={"names": "torch"}
        )


def test_flax_leaves_out_a_tied_head(tmp_path):
    table = Tensor.from_bytes(VALUES.tobytes(), "float32", VALUES.shape)
    model = {"embed.weight": table, "head.weight": table}
    source = Checkpoint(model, aliases={"head.weight": "embed.weight"})
    ckptreg.convert(source, tmp_path / "out", None, "orbax", dst_options={"names": "flax"})
    found = ckptreg.read(tmp_path / "out").model
    assert {name: t.tobytes() for name, t in found.items()} == {"embed.embedding": VALUES.tobytes()}


def test_flax_warns_that_batch_statistics_are_not_mapped(tmp_path):
    zeros = Tensor.zeros("float32", (2, 2))
    source = Checkpoint({"fc.kernel": zeros}, extra={"batch_stats": {"mean": zeros}})
    report = ckptreg.convert(source, tmp_path / "out", None, "dcp", dst_options={"names": "torch"})
    assert any(note.kind == "warning" and "running_mean" in note.message for note in report.notes)
