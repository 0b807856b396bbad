"""The flags that take the layout from a job's FSDP config."""

from argparse import Namespace
from collections.abc import Iterator

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.cli.parser import Parser
from ckptreg.errors import OptionError
from ckptreg.layout import Layout
from ckptreg.layout.fsdp_config import FsdpConfig
from ckptreg.tensor import as_dtype


def add_arguments(parser: Parser) -> None:
    parser.heading("layout from an xtuner-style FSDP config")
    parser.value("--fsdp-config", "FILE", "A JSON file, in place of --layout.")
    parser.value("--world-size", "N", "How many ranks the job has.", type=int)
    parser.switch("--fsdp-dtypes", "Cast the weights as its param_dtype and fp32_lm_head say.")


def layout(args: Namespace) -> Layout | str | None:
    """Return the config's layout, or `--layout` if there is no config."""
    plain: str | None = args.layout
    if args.fsdp_config is None and args.world_size is None and not args.fsdp_dtypes:
        return plain
    if args.fsdp_config is None or args.world_size is None or plain is not None:
        raise OptionError("Give --fsdp-config and --world-size together, and no --layout.")
    return Layout.from_fsdp_config(args.fsdp_config, args.world_size)


def casts(args: Namespace) -> Iterator[Transform]:
    """Yield the cast that `--fsdp-dtypes` asks for."""
    if not (args.fsdp_dtypes and args.fsdp_config):
        return
    from ckptreg.transforms.casting import with_dtypes  # slow to import

    config = FsdpConfig.load(args.fsdp_config)
    if (dtype := as_dtype(config.param_dtype)).kind != "float":
        raise OptionError(f"In {args.fsdp_config}, param_dtype {dtype} is not floating point.")

    def cast(checkpoint: Checkpoint) -> Checkpoint:
        model, aliases = checkpoint.model, checkpoint.aliases
        heads = {aliases.get(name, name) for name in model if "lm_head" in name.split(".")}
        wide = heads if config.fp32_lm_head else ()
        dtypes = {
            name: as_dtype("float32") if aliases.get(name, name) in wide else dtype
            for name, tensor in model.items()
            if tensor.dtype.kind == "float"
        }
        return with_dtypes(checkpoint, dtypes)

    yield cast
