"""The library's arguments, where one function's might be taken for another's."""

import pytest
import torch

import ckptreg
from ckptreg.errors import OptionError
from tests.support.compare import arange
from tests.support.corpus import Case

DCP = Case("dcp-fsdp2-world3").entry


def test_convert_says_where_a_formats_options_go(tmp_path):
    with pytest.raises(OptionError, match=r"no argument model_key.*dst_options"):
        ckptreg.convert(DCP, tmp_path / "out", model_key="net")


def test_read_takes_rules_for_any_format(tmp_path):
    rules = {"*": {"tp": 1}}
    assert ckptreg.read(DCP, rules=rules).model == ckptreg.read(DCP).model
    for rank, part in enumerate(arange(2, 4).chunk(2, 1)):
        torch.save({"w": part.clone()}, tmp_path / f"consolidated.{rank:02}.pth")
    assert torch.equal(ckptreg.read(tmp_path, rules=rules).model["w"].read(), arange(2, 4))


@pytest.mark.parametrize("arguments", [["dp=2"], [{"tp": 2}, {"*": {"tp": 0}}]])
def test_a_layout_says_where_text_and_tables_go(arguments):
    with pytest.raises(OptionError, match=r"Layout\.parse"):
        ckptreg.Layout(*arguments)


def test_reshape_works_out_one_size():
    tensor = ckptreg.Checkpoint.from_state_dict({"w": arange(2, 6)}).model["w"]
    assert torch.equal(tensor.reshape((-1, 4)).read(), arange(2, 6).reshape(-1, 4))
    with pytest.raises(ValueError, match="cannot reshape"):
        tensor.reshape((-1, 5))


@pytest.mark.parametrize(("keyword", "advice"), [("to", "dst_fmt="), ("dtype", "transforms.cast")])
def test_convert_says_what_it_has_for_a_flag(keyword, advice, tmp_path):
    with pytest.raises(OptionError, match=f"no argument {keyword}. Use {advice} instead"):
        ckptreg.convert(DCP, tmp_path / "out", **{keyword: "x"})


def test_a_bare_model_is_refused_with_advice(tmp_path):
    model, out = torch.nn.Linear(2, 2), tmp_path / "out.pt"
    with pytest.raises(OptionError, match="Linear is not a checkpoint"):
        ckptreg.write(model, out)
    with pytest.raises(OptionError, match="Linear is not a checkpoint"):
        ckptreg.async_write(model, out).result()


def test_swapped_arguments_are_refused(tmp_path):
    with pytest.raises(OptionError, match="must be a path, not a Checkpoint"):
        ckptreg.write(tmp_path / "out", ckptreg.read(DCP))
