"""Have PhysicsNeMo write the stored folders, and resume what ckptreg makes of them."""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file

import ckptreg

HOME = Path(__file__).parent / "folders/physicsnemo"
# Only its vision models need these.
for absent in ("", ".layers", ".layers.attention", ".models", ".models.swin_transformer"):
    sys.modules[f"timm{absent}"] = MagicMock(__spec__=MagicMock())


def job(seed, with_head=False):
    from physicsnemo.models.mlp import FullyConnected

    torch.manual_seed(seed)
    models = [FullyConnected(in_features=3, layer_size=4, out_features=2, num_layers=3)]
    models += [torch.nn.Linear(2, 5)] if with_head else []
    optimizer = torch.optim.Adam(torch.nn.Sequential(*models).parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"models": models, "optimizer": optimizer, "scheduler": scheduler}


def train(job, steps):
    for step in steps:
        torch.manual_seed(step)
        torch.nn.Sequential(*job["models"])(torch.randn(4, 3)).square().mean().backward()
        job["optimizer"].step(), job["scheduler"].step(), job["optimizer"].zero_grad()
    return job["models"][0].state_dict()


def record(job, name):
    expected = {}
    for model in job["models"]:
        for key, weight in model.named_parameters():
            stem = type(model).__name__
            expected[f"{stem}/model/{key}"] = weight.detach()
            expected |= {
                f"{stem}/optim/{key}/{k}": v for k, v in job["optimizer"].state[weight].items()
            }
    save_file(expected, HOME / f"{name}.safetensors")


def main():
    from physicsnemo import Module
    from physicsnemo.utils.checkpoint import load_checkpoint, save_checkpoint

    shutil.rmtree(HOME, ignore_errors=True)
    pair = job(0, with_head=True)
    train(pair, range(3))
    save_checkpoint(HOME / "pair", **pair, epoch=1)
    pair["models"][0].save(HOME / "pair/FullyConnected.0.1.mdlus", legacy_format=True)
    record(pair, "pair")
    run = job(0)
    for epoch in 1, 2:
        train(run, range(3 * epoch - 3, 3 * epoch))
        save_checkpoint(HOME / "run", **run, epoch=epoch, metadata={"loss": 0.5})
    record(run, "run")
    expected = train(run, range(6, 9))

    with tempfile.TemporaryDirectory() as scratch:
        for fmt in "physicsnemo", "dcp", "accelerate":
            middle, out = Path(scratch, fmt), Path(scratch, f"{fmt}-back")
            ckptreg.convert(HOME / "run", middle, dst_fmt=fmt)
            ckptreg.convert(middle, out, dst_fmt="physicsnemo", verify=True)
            resumed, metadata = job(1), {}
            assert load_checkpoint(out, **resumed, metadata_dict=metadata) == 2
            assert metadata == {"loss": 0.5}
            torch.testing.assert_close(train(resumed, range(6, 9)), expected, rtol=0, atol=0)
            built = Module.from_checkpoint(str(out / "FullyConnected.0.2.mdlus"))
            assert built.state_dict().keys() == expected.keys()
            print(f"PhysicsNeMo resumes by way of {fmt}.")


if __name__ == "__main__":
    main()
