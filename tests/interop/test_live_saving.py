"""Four gloo ranks save together, and each format's own library reads the result."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckptreg
from tests.support.compare import assert_same_tree
from tests.support.corpus_jobs import SOURCES, WRAPPERS, gathered, step
from tests.support.judges import load_dcp, load_full
from tests.support.ranks import run_ranks

METASEQ, FULL = SOURCES[0], SOURCES[2]
JUDGES = {"fsdp-full": load_full, "dcp": load_dcp}
JOBS = [
    *((wrapper, "objects", "fsdp-full") for wrapper in WRAPPERS if wrapper != "plain"),
    *((wrapper, "state_dict", "dcp") for wrapper in ("fsdp1", "fsdp2-tp", "domain")),
    ("hsdp", "state_dict", "fsdp-full"),
]


def source_for(wrapper):
    return METASEQ if wrapper == "fsdp1-flat" else FULL  # it needs an optimizer of one group


def save_in_every_way(folder):
    reports = {}
    for wrapper, given, fmt in JOBS:
        source = source_for(wrapper)
        optimizer = source.optimizer(model := WRAPPERS[wrapper](source.model()))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        ckptreg.load_into(source.case.entry, model, optimizer)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 3}
        if given == "state_dict":
            state["model"], state["optimizer"] = get_state_dict(model, optimizer)
            state = ckptreg.Checkpoint.from_state_dict(
                {**state, "scheduler": scheduler.state_dict()}
            )
        options = {"layout": "dp=3"} if fmt == "dcp" else {}
        if wrapper in ("ddp", "compiled"):
            options["group"] = dist.group.WORLD
        dst = folder / f"{wrapper}-{given}"
        reports[wrapper, given] = ckptreg.write(
            state, dst, fmt, fsync=False, verify=True, **options
        )
    return reports


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, run_ranks(save_in_every_way, 4, folder)


@pytest.mark.parametrize(("wrapper", "given", "fmt"), JOBS)
def test_one_process_resumes_from_what_four_saved(saved, wrapper, given, fmt):
    folder, ranks = saved
    assert [reports[wrapper, given].warnings for reports in ranks] == [[]] * 4
    source, state = source_for(wrapper), JUDGES[fmt](folder / f"{wrapper}-{given}")
    expected, expected_optimizer = source.resumed()
    assert_same_tree(state["model"], gathered(expected))
    for name, slots in state["optimizer"]["state"].items():
        assert_same_tree(slots, expected_optimizer.state[expected.get_parameter(name)], name)
    assert (state["epoch"], state["scheduler"]["step_size"]) == (3, 5)

    model = source.model()
    model.load_state_dict(state["model"])
    groups = state["optimizer"]["param_groups"]
    parameters = [{"params": list(map(model.get_parameter, group["params"]))} for group in groups]
    (optimizer := torch.optim.AdamW(parameters)).load_state_dict(state["optimizer"])
    step(model, optimizer)
    step(expected, expected_optimizer)
    assert_same_tree(gathered(model), gathered(expected))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp1-no-shard", "fsdp2-tp", "hsdp"])
def test_tied_weights_are_stored_once(saved, wrapper):
    model = load_full(saved[0] / f"{wrapper}-objects")["model"]
    assert model["output.weight"].data_ptr() == model["tok_embeddings.weight"].data_ptr()
