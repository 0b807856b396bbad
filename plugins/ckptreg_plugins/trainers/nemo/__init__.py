"""`nemo`: NeMo's archives and folders. Read only.

    NAME.nemo                                 a tar, plain or gzipped, of one of the forms below
    model_config.yaml, and                    NeMo 1
      model_weights.ckpt                        a state dict
      mp_rank_TT/model_weights.ckpt             one for each rank, or in tp_rank_TT_pp_rank_PPP/
      model_weights/                            Megatron's distributed format
    weights/, context/model.yaml              NeMo 2: Megatron's distributed format

Every command imports this module, so it imports the reading code only on use.
"""

from collections.abc import Sequence

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Note
from ckptreg_plugins.trainers.nemo import folder


@frozen(kw_only=True)
class ReadOptions:
    optimizer: bool = kit.option(True, "Read the optimizer.")
    rules: Sequence[kit.Rule] = kit.option(
        (), "How tensor parallelism cuts modules that are not the stock ones.", kit.load_rules
    )


class NemoReader(kit.Reader):
    """A .nemo archive, or NeMo's folder of weights/ and context/."""

    name = "nemo"
    Options = ReadOptions
    supersedes = ("megatron",)

    def detect(self, location: Location) -> Match | None:
        if location.name.lower().endswith(".nemo") and location.is_file():
            if not kit.is_torch_save(location.open()):
                return Match(Confidence.FORMAT, "it is a .nemo file")
        elif folder.has_context(location):
            return Match(Confidence.STEP_FOLDER, "it has weights/ and context/")
        elif folder.is_unpacked(location):
            return Match(Confidence.RUN_FOLDER, f"it has {folder.CONFIG} and weights")
        elif folder.last_steps(location):
            return Match(Confidence.RUN_FOLDER, "it holds NeMo's last checkpoint")
        return None

    def read(self, location: Location, options: ReadOptions) -> Checkpoint:
        from ckptreg_plugins.trainers.nemo.reader import read_folder

        def read(place: Location) -> Checkpoint:
            return read_folder(place, options.optimizer, options.rules)

        if not location.is_dir():
            return kit.read_archive(location, read)
        if not (steps := folder.last_steps(location)):
            return read(location)
        step = kit.only_one(steps, location, "last checkpoint")
        kit.with_side_files(Checkpoint(), location, [entry.name for entry in location.children()])
        message = f"Reading {step.name}, which NeMo marks as last, and nothing else of {location}."
        return read(step).with_notes(Note("info", message))


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [NemoReader()]
