"""What is fuzzed: places in real checkpoints where other bytes are put, read and converted."""

import io
import json
import re
import shutil
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import zstandard

import ckptreg
from ckptreg.containers.pickler import dumps
from ckptreg.containers.unpickler import loads
from ckptreg.errors import PluginError

CORPUS = Path(__file__).parents[1] / "corpus"
_SMALL = 4 << 20  # a claim within the limits may still be too large to write for each input
_RULES = b"""
"*.wq.weight" = { tp = 0, mesh = ["tp"] }
"*.wo.weight" = { tp = { dim = 1, sections = [1, 1], heads = 2 } }
"*norm.weight" = { tp = "replicate" }
"""


@dataclass
class Site:
    """A file of `checkpoint`, or one named by an option, whose content `wrap` makes."""

    checkpoint: Path
    file: Path
    seed: bytes
    wrap: Callable[[bytes], bytes] = bytes
    options: dict = field(default_factory=dict)
    to: str = "fsdp-full"
    """A config is interpreted only for a format that names the weights differently."""

    def attempt(self, data):
        """Read and convert with `data` in place. True if that works, and False if it is refused."""
        original = self.file.read_bytes()
        self.file.write_bytes(self.wrap(data))
        out = self.checkpoint.with_name("out")
        try:
            checkpoint = ckptreg.read(self.checkpoint, **self.options)
            if sum(tensor.nbytes for _, tensor in checkpoint.tensors()) < _SMALL:
                ckptreg.write(checkpoint, f"{out}/", self.to, fsync=False, jobs=1)
        except PluginError:  # every plugin here is ours, and this gives no cause
            raise
        except ckptreg.CkptregError as error:
            if isinstance(error.__cause__, MemoryError):
                raise
            return False
        finally:
            self.file.write_bytes(original)
            shutil.rmtree(out, ignore_errors=True)
        return True


def _copy(case, scratch):
    if not (scratch / case).exists():
        shutil.copytree(CORPUS / case / "checkpoint", scratch / case)
    return scratch / case


def _whole(checkpoint, pattern, to="fsdp-full", **options):
    file = min(checkpoint.rglob(pattern))
    return Site(checkpoint, file, file.read_bytes(), options=options, to=to)


def _rezipped(data, pickled=None, method=zipfile.ZIP_STORED):
    """A torch.save file that records no CRCs, which would stop nearly every mutation."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            replaced = pickled is not None and name.endswith("/data.pkl")
            new.writestr(zipfile.ZipInfo(name), pickled if replaced else old.read(name), method)
        for record in new.infolist():
            record.CRC = 0
    return out.getvalue()


def _pickle_in(checkpoint, pattern):
    file = min(checkpoint.rglob(pattern))
    data = file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        seed = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return Site(checkpoint, file, seed, lambda pickled: _rezipped(data, pickled))


def _tiny(scratch, name, fmt, **options):
    full = ckptreg.read(CORPUS / "full-views-prefixes/checkpoint")
    few = ckptreg.Checkpoint(model=dict(list(full.model.items())[:3]), extra={"step": (1, [2])})
    ckptreg.write(few, scratch / name, fmt, fsync=False, **options)
    return scratch / name


def pickles(scratch):
    """The pickle inside a torch.save file, for each format that is made of them."""
    return [
        _pickle_in(_copy(case, scratch), pattern)
        for case, pattern in [
            ("full-fsdp1", "*.pt"),
            ("full-views-prefixes", "*.pt"),
            ("fairscale-llama2-mp2", "*.01.pth"),
            ("metaseq-mp1-dp4-no-part", "*shard0.pt"),
            ("metaseq-consolidated", "*.pt"),
            ("ranks-dtensor-fsdp2", "model*_0.pt"),
            ("ranks-shardedtensor", "optim*_1.pt"),
            ("deepspeed-zero1-fp16-w2", "*optim_states.pt"),
            ("deepspeed-zero3-bf16-w3", "*model_states.pt"),
            ("deepspeed-universal-from-zero2", "exp_avg.pt"),
            ("megatron-legacy-tp2-pp2", "*.pt"),
        ]
    ]


def containers(scratch):
    """Whole files: zip, stored and deflated, torch's legacy format, and safetensors."""
    stored = _tiny(scratch, "zip/full.pt", "fsdp-full")
    sites = [
        Site(stored.parent, stored, _rezipped(stored.read_bytes(), method=method))
        for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    ]
    plain = _tiny(scratch, "plain/model.safetensors", "safetensors").parent
    ranks = _copy("dcp-hf-safetensors-sharded", scratch)
    return [
        *sites,
        _whole(_copy("full-legacy-serialization", scratch), "*.pt"),
        _whole(plain, "*.safetensors"),
        _header_in(plain),
        _header_in(ranks),
    ]


def _header_in(checkpoint):
    file = min(checkpoint.glob("*.safetensors"))
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")

    def wrap(header):
        return len(header).to_bytes(8, "little") + header + data[end:]

    return Site(checkpoint, file, data[8:end], wrap)


def dcp(scratch):
    """Metadata, and items: a tensor, an object, and a compressed stream."""
    tiny = _tiny(scratch, "tiny", "dcp", layout="dp=2")
    return [
        _whole(tiny, ".metadata"),
        _whole(_copy("dcp-fsdp1-torch21", scratch), ".metadata"),
        _whole(_copy("megatron-torch-dist-dp-reshardable-tp2-dp2", scratch), ".metadata"),
        _item_in(_tiny(scratch, "tensor", "dcp"), 0),
        _item_in(_tiny(scratch, "object", "dcp"), -1),
        _item_in(_tiny(scratch, "zstd", "dcp"), 0, zstd=True),
    ]


def _item_in(checkpoint, index, zstd=False):
    """One item, moved to a file of its own so that its length may change."""
    metadata, _ = loads((checkpoint / ".metadata").read_bytes(), ".metadata")
    place = list(metadata.state["storage_data"].values())[index].state
    item = (checkpoint / place["relative_path"]).read_bytes()[place["offset"] :][: place["length"]]
    (file := checkpoint / "__0_1.distcp").touch()
    place |= {"relative_path": file.name, "offset": 0}
    place["transform_descriptors"] = ["stream.zstd/1"] if zstd else None

    def wrap(data):
        place["length"] = len(data)
        (checkpoint / ".metadata").write_bytes(dumps(metadata))
        return data

    seed = _rezipped(item)
    return Site(checkpoint, file, zstandard.compress(seed) if zstd else seed, wrap)


def texts(scratch):
    """The JSON and TOML that users type, and that which lies in checkpoints."""
    llama = _copy("fairscale-llama2-mp2", scratch)
    ckptreg.convert(
        llama, hf := scratch / "hf", dst_fmt="hf", dst_options={"max_shard_size": 20000}
    )
    ckptreg.convert(llama, cut := scratch / "cut", dst_fmt="dcp", layout="tp=2")

    def typed(case, option, seed):
        (file := scratch / f"{option}.{'toml' if option == 'rules' else 'json'}").touch()
        return Site(_copy(case, scratch), file, seed, options={option: str(file)})

    def fact(case, *keys):
        facts = json.loads((CORPUS / case / "case.json").read_text())
        return re.sub(rb"\s", b"", json.dumps(facts[keys[0]][keys[1]]).encode())

    flat, positional = "ranks-fsdp1-local-flat", "full-int-optim-keys"
    return [
        typed(llama.name, "rules", _RULES),
        typed(flat, "schema", fact(flat, "layout", "flat_params")),
        typed(positional, "param_names", fact(positional, "scalars", "optim_index_to_name")),
        _whole(llama, "params.json", "hf"),
        _whole(cut, "ckptreg.json", "dcp"),
        _whole(hf, "config.json", "fairscale", fmt="hf"),
        _whole(hf, "*.index.json"),
        _whole(_copy("ranks-dtensor-fsdp2", scratch), "fsdp_config.json"),
    ]


TARGETS = {target.__name__: target for target in (pickles, containers, dcp, texts)}
