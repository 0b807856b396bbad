"""Loading metaseq's files with torch and fairscale, never with our reader."""

import argparse
import sys
from types import ModuleType
from unittest import mock

import torch

_LOCKING_ARRAY = "metaseq.data.document_to_sequence"


class LockingArray:
    """Stands in for the one class of metaseq's that its files name."""

    def __setstate__(self, state):
        self.state = state


def importable_metaseq():
    module = ModuleType(_LOCKING_ARRAY)
    module.LockingArray = LockingArray
    return mock.patch.dict(sys.modules, dict.fromkeys(["metaseq", _LOCKING_ARRAY], module))


def load_shard(file):
    """The saved tree, with dicts in place of objects so that it can be compared."""
    allowed = [argparse.Namespace, (LockingArray, f"{_LOCKING_ARRAY}.LockingArray")]
    with torch.serialization.safe_globals(allowed):
        return _plain(torch.load(file, weights_only=True))


def _plain(node):
    if isinstance(node, argparse.Namespace | LockingArray):
        node = vars(node)
    return {key: _plain(value) for key, value in node.items()} if isinstance(node, dict) else node


def consolidate(shards):
    """One part's weights and moments by fairscale's own code, under the corpus's keys.

    It fills in ties only from the last unit, so they are left out.
    """
    from fairscale.nn import FullyShardedDataParallel

    metadata = [shard["shard_metadata"] for shard in shards]
    modules = metadata[0]["param_metadata"]
    aliases = {alias for module in modules for _, alias in module["shared_param_info"]}

    def joined(dicts, **options):
        whole = FullyShardedDataParallel.consolidate_shard_weights(dicts, metadata, **options)
        return {name: tensor for name, tensor in whole.items() if name not in aliases}

    found = {f"model/{k}": v for k, v in joined([shard["model"] for shard in shards]).items()}
    keys = [f"{m['fsdp_path']}.{key}".lstrip(".") for m in modules for key in m["params"]]
    for slot in ("exp_avg", "exp_avg_sq") if shards[0].get("last_optimizer_state") else ():
        states = [shard["last_optimizer_state"]["state"] for shard in shards]
        dicts = [{keys[at]: slots[slot] for at, slots in state.items()} for state in states]
        found |= {f"optim/{k}/{slot}": v for k, v in joined(dicts, strict=False).items()}
    return found


def glue_opt(parts):
    """OPT's whole tensors from those of its model parts, as Megatron's layers split them."""

    def glue(key, pieces):
        if "qkv_proj" in key:
            thirds = zip(*(piece.chunk(3) for piece in pieces), strict=True)
            return torch.cat([piece for third in thirds for piece in third])
        if "out_proj.weight" in key or "fc2.weight" in key:
            return torch.cat(pieces, dim=1)
        if any(mark in key for mark in ("embed_tokens", "fc1", "k_proj", "v_proj", "q_proj")):
            return torch.cat(pieces)
        assert all(torch.equal(piece, pieces[0]) for piece in pieces), key
        return pieces[0]

    return {key: glue(key, [part[key] for part in parts]) for key in parts[0]}
