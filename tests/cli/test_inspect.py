"""What `inspect` answers, folds and draws."""

import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support import quantized
from tests.support.corpus import Case


def answers(result):
    rows = result.out.partition("\n\n")[0].splitlines()
    return dict(re.split("  +", row, maxsplit=1) for row in rows)


def test_the_first_lines_answer_what_people_ask(cli):
    found = answers(cli("inspect", Case("megatron-legacy-tp2-pp2").entry))
    assert [*found.items()][:5] == [
        ("model", "llama, under megatron names"),
        ("parameters", "2,312"),
        ("step", "3"),
        (
            "can resume",
            "yes: it has weights, optimizer, scheduler, random state (not found: data position)",
        ),
        ("layout", "pp=2,tp=2 (4 ranks)"),
    ]


def test_parameters_are_counted_as_torch_counts_them(cli, tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Linear(1000, 1500), torch.nn.BatchNorm1d(4), torch.nn.Linear(1000, 1500)
    )
    model[2].weight = model[0].weight
    torch.save({"model": model.state_dict(), "trainer": {"global_step": 9}}, tmp_path / "a.pt")
    found = answers(cli("inspect", tmp_path / "a.pt"))
    assert found["parameters"] == f"1.5 million ({sum(p.numel() for p in model.parameters()):,})"
    assert (found["step"], found["can resume"]) == ("9", "no: it lacks the optimizer")


def test_scales_are_no_parameters_and_unknown_codes_are_not_counted(cli, tmp_path):
    weight = torch.zeros(8, 8).to(torch.float8_e4m3fn)
    tensors = {"fc.weight": weight, "fc.weight_scale_inv": torch.ones(2, 2)}
    quantized.save(tmp_path / "fp8", tensors, quantized.block_fp8([4, 4]))
    assert cli("inspect", tmp_path / "fp8", "--json").json["parameters"] == 64
    packed = {"fc.qweight": torch.zeros(1, 8, dtype=torch.int32), "fc.scales": torch.ones(1, 8)}
    save_file(packed, tmp_path / "gptq.safetensors")
    assert cli("inspect", tmp_path / "gptq.safetensors", "--json").json["parameters"] is None


def test_an_optimizer_that_is_not_read_leaves_resuming_open(cli, tmp_path):
    save_file({"fc.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "adam.dat").write_bytes(b"\0" * 2**20)
    assert "unknown" in answers(cli("inspect", tmp_path))["can resume"]


def test_layers_and_experts_fold_unless_their_shapes_differ(cli, tmp_path):
    tensors = {f"h.{i}.experts.{e}.w1": torch.ones(2) for i in (1, 2, 3, 7) for e in range(4)}
    tensors |= {"h.0.experts.0.w1": torch.ones(3), "fc1": torch.ones(2), "fc2": torch.ones(2)}
    torch.save(tensors, tmp_path / "a.pt")
    assert cli("inspect", tmp_path / "a.pt").out.partition("\n\n")[2].splitlines() == [
        "tensor                      count  dtype    shape",
        "h.{1-3,7}.experts.{0-3}.w1  16     float32  (2,)",
        "h.0.experts.0.w1            1      float32  (3,)",
        "fc1                         1      float32  (2,)",
        "fc2                         1      float32  (2,)",
    ]


def drawn(cli, case, name):
    result = cli("inspect", Case(case).entry, "--draw", name)
    return result.out.partition("\n\n")[2].splitlines()


def test_a_tensor_that_is_cut_twice_is_drawn_as_a_grid(cli):
    assert drawn(cli, "dcp-fsdp2-tp-2x2", "*.w2.weight") == [
        "model/layers.0.w2.weight  float32  (7, 10)",
        "        [:, 0:5]    [:, 5:10]",
        "      +-----------+-----------+",
        "[0:4] | rank 0    | rank 1    |",
        "      +-----------+-----------+",
        "[4:7] | rank 2    | rank 3    |",
        "      +-----------+-----------+",
    ]


def test_flat_partitions_share_the_rows_in_which_they_meet(cli):
    text = "\n".join(drawn(cli, "deepspeed-zero3-bf16-w3", "optim/embed.weight/exp_avg"))
    assert re.findall(r"\[(\S+)\] \| ranks? (\S+)", text) == [
        ("0:7", "0"),
        ("7:8", "0-1"),
        ("8:15", "1"),
        ("15:16", "1-2"),
        ("16:23", "2"),
    ]


@pytest.mark.parametrize(
    ("case", "holders"),
    [
        ("megatron-torch-dist-tp2-pp2", r"\| rank 2 +\| rank 3 +\|"),
        ("megatron-legacy-tp2-pp2", r"\| \S+mp_rank_00_001\S+ \| \S+mp_rank_01_001\S+ \|"),
    ],
)
def test_a_later_stage_is_drawn_on_its_own_ranks(cli, case, holders):
    last = 3 if "legacy" in case else 1
    text = drawn(cli, case, f"decoder.layers.{last}.mlp.linear_fc2.weight")
    assert re.search(holders, "\n".join(text))


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_any_shape_can_be_drawn(cli, tmp_path, shape):
    torch.save({"w": torch.ones(shape), "b": torch.ones(1)}, tmp_path / "a.pt")
    result = cli("inspect", tmp_path / "a.pt", "--draw", "w")
    assert ("| empty |" if 0 in shape else "| a.pt |") in result.out
