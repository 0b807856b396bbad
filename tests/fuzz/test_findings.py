"""What the fuzzers have found, as plain cases."""

import json
import math
import shutil

import pytest

from tests.fuzz.targets import CORPUS, TARGETS


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    found = TARGETS["pickles"](tmp_path_factory.mktemp("pickles"))
    return {site.checkpoint.name: site for site in found}


def test_a_dtensor_whose_shape_holds_a_class_is_refused(sites):
    site = sites["ranks-dtensor-fsdp2"]
    start = site.seed.index(b"K\x0bK\x07\x86")  # the embedding's global shape
    assert not site.attempt(site.seed[:start] + b"ctorch\nSize\n" + site.seed[start + 2 :])


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("dim", math.nan, "dim must be a number, not nan"),
        ("dim", "n/a", "dim must be a number, not 'n/a'"),
        ("norm_eps", "1e-5", "norm_eps must be a number"),
        ("max_seq_len", "8k", "max_seq_len must be a number, not '8k'"),
        ("rope_scaling_factor", "32", "rope_scaling_factor must be a number, not '32'"),
        ("use_scaled_rope", "false", "use_scaled_rope must be true or false, not 'false'"),
        ("tied_embeddings", "false", "tied_embeddings must be true or false, not 'false'"),
        ("n_heads", None, "does not tell the model's"),
    ],
)
def test_a_setting_that_is_no_number_is_refused(key, value, cause, tmp_path, cli):
    folder = shutil.copytree(CORPUS / "fairscale-llama2-mp2/checkpoint", tmp_path / "in")
    params = json.loads((folder / "params.json").read_text())
    (folder / "params.json").write_text(json.dumps(params | {key: value}))
    result = cli("convert", folder, tmp_path / "out", "--to", "hf")
    assert result.code == 2
    assert cause in result.err
