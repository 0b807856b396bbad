"""A metaseq run goes on as a transformers model under FSDP2, with torch's AdamW."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ckptreg
from tests.support.compare import assert_same_tree
from tests.support.corpus import Case
from tests.support.ranks import run_ranks

CASE = Case("metaseq-mp2-dp3")


def new_job():
    from transformers import OPTConfig, OPTForCausalLM

    config = json.loads((CASE.folder / "expected_hf_config.json").read_text())
    model = OPTForCausalLM(OPTConfig.from_dict(config)).eval()
    for module in (*model.model.decoder.layers, model):
        fully_shard(module)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
    return model, torch.optim.AdamW(groups)


def state_of(model, optimizer):
    return {"app": dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))}


def change_trainer(folder):
    model, optimizer = new_job()
    dcp.save(state_of(model, optimizer), checkpoint_id=folder / "template")
    if torch.distributed.get_rank() == 0:
        ckptreg.convert(CASE.entry, folder / "out", like=folder / "template")
    torch.distributed.barrier()

    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "out")
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["app"]["model"],
        optim_state_dict=state["app"]["optim"],
    )

    def whole(tensor):
        return (tensor.full_tensor() if tensor.ndim else tensor).detach().clone()

    def snapshot():
        return {
            name: {slot: whole(t) for slot, t in {"weight": p, **optimizer.state[p]}.items()}
            for name, p in model.named_parameters()
        }

    loaded, tokens = snapshot(), CASE.expected("expected_logits")["input_ids"]
    output = model(tokens, labels=tokens)
    output.loss.backward()
    gradients = {name: whole(p.grad) for name, p in model.named_parameters()}
    optimizer.step()
    return loaded, output.logits.detach(), gradients, snapshot()


def metaseqs_moment(truth, name, slot):
    """From metaseq's own gather, in which `qkv_proj` is all of K, then V, then Q."""
    name = name.removeprefix("model.").replace("decoder.final_layer_norm", "decoder.layer_norm")
    for index, letter in enumerate("kvq"):
        if f".{letter}_proj." in name:
            return truth[f"optim/{name.replace(f'.{letter}_', '.qkv_')}/{slot}"].chunk(3)[index]
    return truth[f"optim/{name}/{slot}"]


def test_metaseq_resumes_under_fsdp2_with_its_moments(tmp_path):
    loaded, logits, gradients, stepped = run_ranks(change_trainer, 2, tmp_path)[0]
    truth, weights = CASE.expected(), CASE.expected("expected_hf")
    expected = {
        name: {
            "weight": weights[f"model/{name}"].float(),
            "step": torch.tensor(float(CASE.scalars["step"])),
            **{slot: metaseqs_moment(truth, name, slot) for slot in ("exp_avg", "exp_avg_sq")},
        }
        for name in loaded
    }
    assert_same_tree(loaded, expected)
    recorded = CASE.expected("expected_logits")["logits"].float()
    assert logits == pytest.approx(recorded, abs=CASE.scalars["logits_atol"])

    # The next step is the one that metaseq's moments and hyperparameters give.
    for name, slots in expected.items():
        weight = torch.nn.Parameter(slots.pop("weight"))
        optimizer = torch.optim.AdamW([weight], **CASE.scalars["param_group"])
        optimizer.state[weight], weight.grad = slots, gradients[name]
        optimizer.step()
        torch.testing.assert_close(stepped[name]["weight"], weight.detach())
