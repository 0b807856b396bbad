"""A file with a table of segments is treated as the file that the table stands for."""

import pytest
from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.containers.torch_save import plan_torch_save
from ckptreg.engine import batches
from ckptreg.engine.estimate import estimate
from ckptreg.engine.executors.base import tasks_of_size
from ckptreg.engine.schedule import Schedule
from ckptreg.engine.settings import Settings
from ckptreg.plan import Plan, SegmentTable
from ckptreg.tensor import Memory, Tensor, stored_bytes
from tests.support.interruptions import SMALL_BLOCKS
from tests.support.plans import digest_of

STORED = Tensor.from_bytes(bytes(range(256)) * 1024, "float32", (256, 256))
SOURCES = {"source": Memory(b"")}


def planned(tensor=STORED, layout="dp=2,tp=3", step=7):
    mesh = kit.Layout.parse(layout).with_rules([kit.Rule("w", {"tp": kit.Split(1)})])
    entries = {"w": mesh.cut("w", tensor.shape).shard(tensor), "step": step}
    return Plan(kit.plan_dcp(kit.DcpContents(entries, world_size=mesh.world_size)))


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    "tensor",
    [STORED, STORED.cast("float64"), STORED[3:].reshape((64, -1)), Tensor.concat([STORED] * 2)],
    ids=["stored", "cast", "view", "joined"],
)
def test_an_estimate_counts_the_steps_of_the_schedule(tensor, batch_bytes, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", batch_bytes)
    plan, settings = planned(tensor, "dp=3,tp=2"), Settings(**SMALL_BLOCKS)
    block = settings.block_bytes
    rounds = batches.Batches(plan).map(lambda batch: Schedule(batch, None, block).first)
    cost = estimate(plan, None, settings)
    assert cost.read_bytes == sum(stored_bytes(s.tensor, s.box) for each in rounds for s in each)
    assert cost.tasks == sum(len(list(tasks_of_size(steps, block))) for steps in rounds)
    assert cost.write_bytes == sum(evolve(f, segments=f.segments).size for f in plan.files)


def test_the_digest_follows_every_column_and_makes_no_segment(monkeypatch):
    monkeypatch.setattr(SegmentTable, "__call__", lambda _: pytest.fail("It was expanded."))

    def digests(plan):
        digest = digest_of(plan, SOURCES)
        return digest.outline, digest.provenance

    layout = "dp=2,tp=2"
    outline, provenance = digests(planned(layout=layout))
    assert digests(planned(layout=layout)) == (outline, provenance)
    assert digests(planned(layout=layout, step=8))[0] != outline
    swapped = planned(layout=layout)
    swapped.files[0].table.shards[0] = 1
    for other in swapped, planned(STORED.permute((1, 0)), layout):
        assert digests(other)[0] == outline
        assert digests(other)[1] not in (provenance, None)


@pytest.mark.parametrize("value", [0, 1 << 70, -0.0, True, None, "", "Δ" * 300, [1, 2]])
def test_a_plain_value_is_the_archive_that_torch_save_plans(value):
    file, _ = kit.plan_dcp(kit.DcpContents({"value": value}))
    assert b"".join(file.segments) == b"".join(plan_torch_save(value))
