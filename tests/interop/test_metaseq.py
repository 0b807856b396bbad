"""fairscale's own FSDP on gloo ranks: it trains and saves, we convert, and it resumes."""

import shutil
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptreg
from tests.support import judges
from tests.support.compare import assert_same_tree, labelled
from tests.support.metaseq import consolidate, load_shard
from tests.support.ranks import run_ranks

SLOTS = ("exp_avg", "exp_avg_sq")
FORMS = {"flat": True, "by-parameter": False}
SAVING_RANKS, RESUMING_RANKS = 2, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 5), nn.Linear(5, 5, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.layers = nn.Sequential(wrap(Block()), wrap(Block()))
        self.norm = nn.LayerNorm(5)
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(5))

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embed(tokens) + self.shift)))


def without_cuda_streams():
    """fairscale orders its collectives with CUDA streams, which on a CPU have nothing to do."""
    stream, patches = mock.MagicMock(), ExitStack()
    stream.__exit__.return_value = False
    for name in "Stream", "current_stream", "stream", "synchronize":
        patches.enter_context(mock.patch(f"torch.cuda.{name}", return_value=stream))
    patches.enter_context(mock.patch("torch.Tensor.record_stream"))
    return patches, stream


def build(form, seed, stream):
    from fairscale.nn import FullyShardedDataParallel

    class OnCpu(FullyShardedDataParallel):
        def _setup_streams(self):
            super()._setup_streams()
            self._streams.update(dict.fromkeys(["all_gather", "post_backward"], stream))

    def wrap(module):
        group = dist.group.WORLD
        return OnCpu(
            module,
            process_group=group,
            process_group_reduce_scatter=group,
            flatten_parameters=FORMS[form],
            bucket_cap_mb=0,  # gloo cannot reduce the 2-D buckets
            compute_device=torch.device("cpu"),
        )

    torch.manual_seed(seed)
    model = wrap(Net(wrap))
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def train(model, optimizer, steps):
    """Every rank takes the same batch, so the gradient does not depend on how many there are."""
    losses = []
    for step in steps:
        tokens = torch.randint(7, (9,), generator=torch.Generator().manual_seed(step))
        loss = nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def gathered(model, optimizer):
    """Weights and moments by fairscale's own gather: each moment takes a turn as the weight."""
    found = {f"model/{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    weights = {parameter: parameter.detach().clone() for parameter in model.parameters()}
    for slot in SLOTS:
        for parameter in weights:
            parameter.data.copy_(optimizer.state[parameter][slot])
        moments = model.state_dict()
        trained = moments.keys() - {"shift", "head.weight"}
        found |= {f"optim/{name}/{slot}": moments[name].clone() for name in trained}
    for parameter, weight in weights.items():
        parameter.data.copy_(weight)
    return found


def save_and_go_on(folder):
    patches, stream = without_cuda_streams()
    results = {}
    with patches:
        for form in FORMS:
            model, optimizer = build(form, 0, stream)
            train(model, optimizer, range(3))
            saved = {
                "weights": model.local_state_dict(),
                "meta": model.local_metadata_dict(),
                "optim": optimizer.state_dict(),
            }
            (folder / form).mkdir(exist_ok=True)
            torch.save(saved, folder / form / f"rank_{dist.get_rank()}.pt")
            results[form] = gathered(model, optimizer), train(model, optimizer, range(3, 6))
    return results


def resume(runs):
    patches, stream = without_cuda_streams()
    results = {}
    with patches:
        for name, (form, pattern, model_key, optimizer_key) in runs.items():
            model, optimizer = build(form, 1, stream)
            saved = torch.load(pattern.format(dist.get_rank()), weights_only=True)
            model.state_dict()  # FSDP sets itself up on first use, which loading does not count as
            model.load_local_state_dict(saved[model_key])
            optimizer.load_state_dict(saved[optimizer_key])
            results[name] = gathered(model, optimizer), train(model, optimizer, range(3, 6))
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fairscale")


@pytest.fixture(scope="module")
def trained(folder):
    return run_ranks(save_and_go_on, SAVING_RANKS, folder)[0]


@pytest.fixture(scope="module")
def resumed(folder, trained):
    layout, runs = {"dp": RESUMING_RANKS}, {}
    metaseq_names = "checkpoint_last-model_part-0-shard{}.pt", "model", "last_optimizer_state"

    def through_dcp(name, form, **options):
        ckptreg.write(folder / "dcp", folder / name, "metaseq", layout=layout, **options)
        runs[name] = form, f"{folder / name}/{metaseq_names[0]}", *metaseq_names[1:]

    for form in FORMS:
        ckptreg.convert(folder / form, folder / f"{form}-resharded", layout=layout)
        runs[f"{form}-resharded"] = (
            form,
            f"{folder}/{form}-resharded/rank_{{}}.pt",
            "weights",
            "optim",
        )
    ckptreg.convert(folder / "by-parameter", folder / "dcp", dst_fmt="dcp", layout="dp=4")
    through_dcp("flat-from-dcp", "flat")
    through_dcp("by-parameter-from-dcp", "by-parameter", flatten=False)

    # The control has the right lengths, and two weights of one shape in each other's place.
    block = [["down.weight", [5, 5]], ["up.bias", [5]], ["up.weight", [5, 5]]]
    root = [["embed.weight", [7, 5]], ["norm.weight", [5]], ["norm.bias", [5]]]
    schema = {"flat_param_0": {"params": root}} | {
        f"layers.{i}.flat_param_0": {"params": [[f"layers.{i}.{k}", shape] for k, shape in block]}
        for i in range(2)
    }
    through_dcp("control", "flat", schema=schema)
    return run_ranks(resume, RESUMING_RANKS, runs)[0]


def without_steps(tensors):
    return {key: tensor for key, tensor in tensors.items() if not key.endswith("/step")}


@pytest.mark.parametrize("form", FORMS)
def test_we_read_what_fairscale_gathers(form, folder, trained):
    checkpoint = ckptreg.read(folder / form)
    assert (checkpoint.origin.format, checkpoint.notes) == ("metaseq", ())
    assert_same_tree(without_steps(labelled(checkpoint)), trained[form][0])
    assert checkpoint.aliases == {"head.weight": "embed.weight"}


def test_shards_in_the_wrong_order_do_not_pass(folder, trained, tmp_path):
    for rank in range(2):
        shutil.copy(folder / "flat" / f"rank_{rank}.pt", tmp_path / f"rank_{1 - rank}.pt")
    with pytest.raises(ckptreg.CkptregError, match="changed places"):
        ckptreg.read(tmp_path)
    for file in list(tmp_path.iterdir()):  # the names that they record now tell nothing
        file.rename(file.with_name(file.name.replace("rank_", "shard_")))
    with pytest.raises(ckptreg.CkptregError, match="padding"):
        ckptreg.read(tmp_path)


@pytest.mark.parametrize("route", ["resharded", "from-dcp"])
@pytest.mark.parametrize("form", FORMS)
def test_fairscale_resumes_at_another_world_size(form, route, trained, resumed):
    state, losses = resumed[f"{form}-{route}"]
    source = form if route == "resharded" else "by-parameter"
    assert_same_tree(state, trained[source][0])
    assert losses == pytest.approx(trained[source][1], rel=1e-5)


def test_a_wrong_order_loads_silently_and_is_caught(trained, resumed):
    state, losses = resumed["control"]
    with pytest.raises(AssertionError, match=r"layers\.0\.up\.weight"):
        assert_same_tree(state, trained["by-parameter"][0])
    assert losses != pytest.approx(trained["by-parameter"][1], rel=1e-2)


@pytest.mark.parametrize("shards", [1, 4, 16])
def test_fairscale_consolidates_our_shards(shards, folder, trained, tmp_path):
    ckptreg.convert(folder / "flat", tmp_path / "full.pt", dst_fmt="fsdp-full")
    ckptreg.write(tmp_path / "full.pt", tmp_path / "out", "metaseq", layout={"dp": shards})
    files = [f"checkpoint_last-model_part-0-shard{rank}.pt" for rank in range(shards)]
    saved = [load_shard(tmp_path / "out" / name) for name in files]
    expected = {k: v for k, v in trained["flat"][0].items() if k != "model/head.weight"}
    assert_same_tree(consolidate(saved), expected)
    if shards > 1:
        with pytest.raises(AssertionError, match="!="):
            assert_same_tree(consolidate([saved[1], saved[0], *saved[2:]]), expected)


def test_an_unwrapped_model_goes_on_from_a_full_file(folder, trained, tmp_path):
    model = Net(lambda block: block)
    optimizer = torch.optim.AdamW(dict(model.named_parameters()).values())
    ckptreg.convert(folder / "flat", tmp_path / "full.pt", dst_fmt="fsdp-full")
    saved = judges.load_full(tmp_path / "full.pt")
    model.load_state_dict(saved["weights"])
    saved["optim"]["param_groups"][0]["params"] = [name for name, _ in model.named_parameters()]
    optimizer.load_state_dict(saved["optim"])
    assert train(model, optimizer, range(3, 6)) == pytest.approx(trained["flat"][1], rel=1e-5)
