"""`orbax`: JAX checkpoints, as orbax-checkpoint 0.12 writes them, and the names of JAX models.

_CHECKPOINT_METADATA, commit_success.txt    at the top of a save
ITEM/                                       each item of a manager's step; a lone item is the top
ITEM/_METADATA, ITEM/_strings.json          the tree, and its text leaves
ITEM/NAME/                                  an array's zarr header and chunks, as files
ITEM/manifest.ocdbt, d/, ocdbt.process_N/   the same keys in an OCDBT store
ITEM/metadata                               a JSON item
"""

from ckptreg import toolkit as kit


# The conventions are a plugin of their own, which must not import the reader or the writer.
@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    from ckptreg_plugins.formats.orbax.reader import OrbaxReader

    return [OrbaxReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    from ckptreg_plugins.formats.orbax.writer import OrbaxWriter

    return [OrbaxWriter()]
