"""fairscale's parallel layers, on gloo ranks, load what we write and write what we read."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import ckptreg
from tests.support.compare import assert_same_tree
from tests.support.corpus import Case
from tests.support.ranks import run_ranks

LLAMA2, LLAMA3 = Case("fairscale-llama2-mp2"), Case("fairscale-llama3-mp4")


class ParallelLlama(nn.Module):
    """A Llama of fairscale's layers, built from params.json alone as Meta's loader builds it."""

    def __init__(self, params, vocabulary, embedding_dim):
        from fairscale.nn.model_parallel import layers

        def column(inputs, outputs, gather=False):
            return layers.ColumnParallelLinear(inputs, outputs, bias=False, gather_output=gather)

        def row(inputs, outputs):
            return layers.RowParallelLinear(inputs, outputs, bias=False, input_is_parallel=True)

        super().__init__()
        dim, eps, multiple = params["dim"], params["norm_eps"], params["multiple_of"]
        self.size, self.theta = dim // params["n_heads"], params.get("rope_theta", 10000)
        keys = params.get("n_kv_heads", params["n_heads"]) * self.size
        inner = int(params.get("ffn_dim_multiplier", 1) * int(8 * dim / 3))
        inner = -(-inner // multiple) * multiple
        embedding = layers.ParallelEmbedding if embedding_dim else layers.VocabParallelEmbedding
        self.tok_embeddings = embedding(vocabulary, dim)
        self.layers = nn.ModuleList()
        for _ in range(params["n_layers"]):
            self.layers.append(layer := nn.Module())
            layer.attention = nn.ModuleDict(
                {
                    "wq": column(dim, dim),
                    "wk": column(dim, keys),
                    "wv": column(dim, keys),
                    "wo": row(dim, dim),
                }
            )
            layer.feed_forward = nn.ModuleDict(
                {"w1": column(dim, inner), "w2": row(inner, dim), "w3": column(dim, inner)}
            )
            layer.attention_norm, layer.ffn_norm = nn.RMSNorm(dim, eps), nn.RMSNorm(dim, eps)
        self.norm, self.output = nn.RMSNorm(dim, eps), column(dim, vocabulary, gather=True)

    def heads(self, rows, rotate=True):
        heads = rows.unflatten(-1, (-1, self.size)).transpose(1, 2).contiguous()
        if not rotate:
            return heads
        speeds = self.theta ** (-torch.arange(0, self.size, 2) / self.size)
        turns = torch.exp(1j * torch.arange(heads.shape[2])[:, None] * speeds)
        return torch.view_as_real(
            torch.view_as_complex(heads.unflatten(-1, (-1, 2))) * turns
        ).flatten(-2)

    def forward(self, tokens):
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            attention, mlp, h = layer.attention, layer.feed_forward, layer.attention_norm(x)
            q, k, v = (self.heads(attention[w](h), w != "wv") for w in ("wq", "wk", "wv"))
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            )
            x = x + attention.wo(mixed.transpose(1, 2).flatten(2))
            h = layer.ffn_norm(x)
            x = x + mlp.w2(functional.silu(mlp.w1(h)) * mlp.w3(h))
        return self.output(self.norm(x))


def fused_layer():
    from fairscale.nn.model_parallel import layers

    torch.manual_seed(0)
    return nn.Sequential(
        layers.ColumnParallelLinear(3, 12, stride=3, keep_master_weight_for_test=True),
        layers.RowParallelLinear(12, 3, keep_master_weight_for_test=True),
    )


def work(jobs, folder):
    from fairscale.nn.model_parallel import initialize_model_parallel

    initialize_model_parallel(dist.get_world_size())
    rank, results = dist.get_rank(), {}
    for name, (case, embedding_dim) in jobs.items():
        params = json.loads((folder / name / "params.json").read_text())
        model = ParallelLlama(params, case.scalars["vocab_size"], embedding_dim)
        state = torch.load(sorted((folder / name).glob("*.pth"))[rank], weights_only=True)
        model.load_state_dict({k: v for k, v in state.items() if k != "rope.freqs"})
        with torch.no_grad():
            results[name] = model(case.expected("expected_logits")["input_ids"])
    fused = fused_layer()
    torch.save(fused.state_dict(), folder / "fused" / f"consolidated.{rank:02}.pth")
    return results | {"masters": [layer.master_weight for layer in fused]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fairscale")
    (folder / "fused").mkdir()
    ckptreg.write(LLAMA3.entry, folder / "resplit", layout="tp=2")
    for name, case, dim in ("llama2-from-hf", LLAMA2, 1), ("llama3-from-hf", LLAMA3, 0):
        weights = {k.removeprefix("model/"): v for k, v in case.expected("expected_hf").items()}
        ckptreg.write(
            ckptreg.Checkpoint.from_state_dict(weights),
            folder / name,
            "fairscale",
            layout="tp=2",
            embedding_dim=dim,
            config=case.folder / "expected_hf_config.json",
        )
    # The control has every name and shape right, and one rank's half of a weight in the other's.
    control = shutil.copytree(folder / "resplit", folder / "control")
    files = sorted(control.glob("*.pth"))
    states, key = [torch.load(file) for file in files], "layers.0.attention.wk.weight"
    for file, state, other in zip(files, states, states[::-1], strict=True):
        torch.save({**state, key: other[key]}, file)
    jobs = dict.fromkeys(["resplit", "llama3-from-hf", "control"], (LLAMA3, 0))
    return folder, run_ranks(work, 2, jobs | {"llama2-from-hf": (LLAMA2, 1)}, folder)[0]


def error(logits, case):
    return (logits - case.expected("expected_logits")["logits"]).abs().max()


@pytest.mark.parametrize(
    ("name", "case"),
    [("resplit", LLAMA3), ("llama3-from-hf", LLAMA3), ("llama2-from-hf", LLAMA2)],
    ids=str,
)
def test_parallel_layers_give_the_logits_of_metas_model(run, name, case):
    assert error(run[1][name], case) < 1e-4


def test_the_control_loads_and_is_wrong(run):
    assert error(run[1]["control"], LLAMA3) > 1e-2


def test_llama_2s_params_have_no_key_that_its_code_refuses(run):
    params = json.loads((run[0] / "llama2-from-hf/params.json").read_text())
    accepted = "dim n_layers n_heads n_kv_heads vocab_size multiple_of ffn_dim_multiplier norm_eps"
    assert params.keys() <= set(accepted.split())


@pytest.mark.parametrize("sections", [3, 1])
def test_strided_layers_join_to_their_master_weights(run, sections):
    rules = {
        "0.*": {"tp": {"dim": 0, "sections": sections}},
        "1.weight": {"tp": 1},
        "1.bias": {"tp": "replicate"},
    }
    model = ckptreg.read(run[0] / "fused", rules=rules).model
    column, row = run[1]["masters"]
    assert_same_tree(model["1.weight"].read(), row)
    assert torch.equal(model["0.weight"].read(), column) == (sections == 3)
