"""`physicsnemo`: the folder of PhysicsNeMo's `save_checkpoint`, or one `.mdlus` archive.

    CLASS.RANK.EPOCH.mdlus      a zip, or before 2.0 a tar: model.pt, args.json, metadata.json
    CLASS.RANK.EPOCH.pt         the state dict of a plain torch module
    checkpoint.RANK.EPOCH.pt    optimizer, scheduler, loss scaler, epoch and the job's metadata

All epochs lie in one folder, and an epoch's training state is written last.
"""

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.physicsnemo.reader import PhysicsNemoReader
from ckptreg_plugins.trainers.physicsnemo.writer import PhysicsNemoWriter


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [PhysicsNemoReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [PhysicsNemoWriter()]
