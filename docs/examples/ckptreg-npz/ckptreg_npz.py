"""NumPy's .npz for ckptreg: a zip with one .npy record for each array."""

import ast

from ckptreg import toolkit as kit

CKPTREG_API = 1
MAGIC = b"\x93NUMPY"
# fmt: off
CODES = {
    "float16": "<f2", "float32": "<f4", "float64": "<f8", "complex64": "<c8", "complex128": "<c16",
    "int8": "|i1", "int16": "<i2", "int32": "<i4", "int64": "<i8", "bool": "|b1",
    "uint8": "|u1", "uint16": "<u2", "uint32": "<u4", "uint64": "<u8",
}
# fmt: on
DTYPES = {code: dtype for dtype, code in CODES.items()}


class NpzReader(kit.Reader):
    """NumPy's archive of named arrays."""

    name = "npz"

    def detect(self, location):
        if location.name.lower().endswith(".npz") and location.is_file():
            return kit.Match(kit.Confidence.FORMAT, "its name ends in .npz")
        return None

    def read(self, location, options):
        archive = kit.ZipArchive(location.open())
        model = {name.removesuffix(".npy"): load(archive.open(name)) for name in archive.names}
        return kit.Checkpoint(model)


def load(record):
    with kit.parsing(record.name, ".npy"):
        if record.read(0, 6) != MAGIC:
            raise ValueError("its first bytes are wrong")
        start = 10 if record.read(6, 1) == b"\x01" else 12  # later versions allow longer headers
        size = int.from_bytes(record.read(8, start - 8), "little")
        header = ast.literal_eval(record.read(start, min(size, 10_000)).decode())
        if str(header["descr"]) not in DTYPES:
            raise kit.UnsupportedError(f"{record.name} has the dtype {header['descr']}.")
        order = range(len(header["shape"]))[:: -1 if header["fortran_order"] else 1]
        shape = [header["shape"][dim] for dim in order]
        stored = kit.Tensor.from_source(record, DTYPES[header["descr"]], shape, start + size)
        return stored.permute(order) if header["fortran_order"] else stored


class NpzWriter(kit.Writer):
    name = "npz"
    abilities = kit.Abilities(dtypes=frozenset(CODES))
    suffixes = (".npz",)

    def plan(self, checkpoint, target):
        if target.is_folder:
            raise kit.OptionError(f"{target.name} is a folder. Name a file, such as model.npz.")
        records = [(f"{name}.npy", [header(t), t]) for name, t in checkpoint.model.items()]
        return kit.Plan([kit.PlannedFile(target.name, kit.plan_zip(records))], single_file=True)


def header(tensor):
    text = repr({"descr": CODES[tensor.dtype.name], "fortran_order": False, "shape": tensor.shape})
    text += " " * (-(len(text) + 11) % 64) + "\n"  # the data starts on a 64-byte boundary
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


@kit.hookimpl
def ckptreg_readers():
    return [NpzReader()]


@kit.hookimpl
def ckptreg_writers():
    return [NpzWriter()]
