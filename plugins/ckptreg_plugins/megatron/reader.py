"""Finding a Megatron checkpoint, and handing it to the reader of its kind."""

from collections.abc import Sequence

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match
from ckptreg_plugins.megatron import buckets, folder, legacy, names, torch_dist

_READERS = {"torch_dist": torch_dist.read, "legacy": legacy.read}


@frozen(kw_only=True)
class ReadOptions:
    iteration: str | None = kit.option(
        None, "A number, or release. By default, the one that the tracker file names.", str
    )
    optimizer: bool = kit.option(True, "Read the optimizer.")
    schema: kit.Schema | None = kit.option(
        None,
        "The contents of the optimizer's buckets, where they cannot be proved.",
        buckets.load_schema,
    )
    rules: Sequence[kit.Rule] = kit.option(
        (), "How tensor parallelism cuts modules that are not the stock ones.", kit.load_rules
    )


class MegatronReader(kit.Reader):
    """A Megatron-Core torch_dist checkpoint, or legacy mp_rank folders."""

    name = names.FORMAT
    Options = ReadOptions

    def detect(self, location: Location) -> Match | None:
        around = folder.around(location)
        if backend := folder.backend(around):
            return Match(Confidence.DIALECT, f"it is an iteration in Megatron's {backend} format")
        # Megatron-DeepSpeed keeps this tracker too, beside DeepSpeed's own.
        if (around / folder.TRACKER).is_file():
            return Match(Confidence.FORMAT, f"it has {folder.TRACKER}")
        if found := folder.iterations(around):
            return Match(Confidence.FORMAT, f"it has Megatron's {found[0].name}")
        return None

    def read(self, location: Location, options: ReadOptions) -> Checkpoint:
        save = folder.find(location, options.iteration)
        if (backend := folder.backend(save)) not in _READERS:
            raise kit.UnsupportedError(
                f"{save} is in Megatron's {backend} format, which is not supported. "
                "Save it with --ckpt-format torch_dist."
            )
        with kit.parsing(save, "Megatron data"):
            checkpoint = _READERS[backend](save, options.rules, options.schema, options.optimizer)
        return folder.with_side_files(checkpoint, save)
