"""The conformance suite passes a sound plugin, and catches each fault that is put into it."""

import inspect
from functools import partial

import pytest
from hypothesis import Phase, settings

import ckptreg
from ckptreg.testing import FormatConformance
from tests.testing import faulty


class Rows(FormatConformance):
    format = "rows"
    partners = ("metaseq",)


class TestTheSoundPlugin(Rows):
    @pytest.fixture(autouse=True)
    def installed(self):
        remove = ckptreg.register(faulty.Plugin())
        yield
        remove()


@pytest.fixture
def unshrunk():
    """Enough examples that chance plays no part. The search ends at the first failure."""
    before = settings.get_current_profile_name()
    settings.register_profile(
        "unshrunk", settings(), max_examples=2000, phases=[Phase.generate], database=None
    )
    settings.load_profile("unshrunk")
    yield
    settings.load_profile(before)


@pytest.mark.usefixtures("unshrunk")
@pytest.mark.parametrize(
    ("fault", "test", "message"),
    [
        (faulty.SwapsShards, "round_trip", r"differs in \d+ of \d+ elements"),
        (faulty.SwapsShards, "holds_a_real_model", "in another order"),
        (faulty.KeepsPadding, "round_trip", r"is \w+ \(\d+,\), not \w+ \(\d+,\)"),
        (faulty.DropsASlot, "round_trip", "/step is missing"),
        (faulty.ChangesADtype, "round_trip", "is float32 .*, not bfloat16"),
        (faulty.ClaimsExtraState, "loses_nothing_silently", "extra/.* is missing"),
        (
            partial(faulty.LosesAnEntry, "lr_scheduler"),
            "keeps_the_training_state",
            "lr_scheduler is m",
        ),
        (partial(faulty.LosesAnEntry, "step"), "keeps_the_training_state", "extra/step is missing"),
        (faulty.DropsASlot, "keeps_the_training_state", "optim/weight/step is missing"),
        (faulty.DropsScales, "keeps_quantized_weights", r"_scale\w* is missing"),
        (faulty.WritesOneStage, "keeps_stages_and_experts", "model/.* is missing"),
        (faulty.MakesAllTrained, "round_trip", "trained, and it was buffer"),
        (faulty.ClaimsEverything, "claims_no_other_files", "rows claims|could be"),
        (faulty.ClaimsNothing, "detects_its_own_files", "not itself a checkpoint"),
        (faulty.ReadsEagerly, "is_lazy", r"Opening read \d+ bytes"),
        (faulty.CountsItsRuns, "writes_the_same_bytes_every_time", "rows.json"),
        (faulty.LeavesOldRanks, "overwriting_leaves_no_old_files", r"leaves out/1\.rows"),
        (faulty.FillsInAMissingRank, "refuses_a_damaged_file", "1.rows is missing, and is not"),
    ],
)
def test_a_fault_is_caught(request, tmp_path, fault, test, message):
    request.addfinalizer(ckptreg.register(faulty.Plugin(fault())))
    method = getattr(Rows(), f"test_{test}")
    known = {"tmp_path": tmp_path, "damage": "missing"}
    with pytest.raises((AssertionError, ckptreg.CkptregError), match=message):
        method(*(known[name] for name in inspect.signature(method).parameters))
