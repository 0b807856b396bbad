"""A small sharded format with an optimizer, and ways to get it wrong."""

import json

from attrs import evolve

from ckptreg import toolkit as kit

INDEX = "rows.json"


class RowsReader(kit.Reader):
    """Each tensor is flattened, padded and cut into one equal slice for each rank."""

    name = "rows"

    def detect(self, location):
        return kit.Match(kit.Confidence.FORMAT, INDEX) if (location / INDEX).is_file() else None

    def read(self, location, options):
        with kit.parsing(location, "rows"):
            index = (location / INDEX).read_json()
            ranks = [self.load(location / f"{rank}.rows") for rank in range(index["ranks"])]
            tensors = [
                self.join([rank["slices"][number] for rank in ranks], shape)
                for number, shape in enumerate(index["shapes"])
            ]
            tree = kit.load_pickle(ranks[0]["tree"], INDEX, lambda key: tensors[int(key)])
        return kit.Checkpoint(
            tree["model"], tree["optim"] and kit.Optimizer.from_tree(tree["optim"]), tree["extra"]
        )

    def load(self, file):
        return kit.load_torch_save(file.open())

    def join(self, slices, shape):
        return kit.Tensor.concat(slices)[: kit.Box.whole(shape).numel].reshape(shape)


class RowsWriter(kit.Writer):
    name = "rows"
    abilities = kit.Abilities(optimizer=True, axes=frozenset({"dp"}))

    def plan(self, checkpoint, target):
        tensors, count = [], target.layout.world_size

        def numbered(tensor):
            tensors.append(tensor)
            return str(len(tensors) - 1)

        optimizer = checkpoint.optimizer and checkpoint.optimizer.to_tree()
        parts = {"model": dict(checkpoint.model), "optim": optimizer}
        tree = kit.dump_pickle({**parts, "extra": self.extra(checkpoint)}, numbered)
        files = []
        for rank in range(count):
            slices = [kit.rank_slice(tensor.flatten(), count, rank) for tensor in tensors]
            segments = kit.plan_torch_save({"tree": tree, "slices": slices})
            files.append(kit.PlannedFile(f"{rank}.rows", segments))
        index = self.index({"ranks": count, "shapes": [tensor.shape for tensor in tensors]})
        files.append(kit.PlannedFile(INDEX, [json.dumps(index).encode()]))
        return kit.Plan(files, replaces=r"\d+\.rows|rows\.json")

    def index(self, facts):
        return facts

    def extra(self, checkpoint):
        return {}


class SwapsShards(RowsReader):
    def join(self, slices, shape):
        return super().join(slices[::-1], shape)


class KeepsPadding(RowsReader):
    def join(self, slices, shape):
        return kit.Tensor.concat(slices) if len(shape) == 1 else super().join(slices, shape)


class DropsASlot(RowsWriter):
    """It does so in `fit`, which `--verify` takes on trust."""

    def fit(self, checkpoint, target):
        if not (optimizer := checkpoint.optimizer):
            return checkpoint
        state = {k: {s: v[s] for s in v if s != "step"} for k, v in optimizer.state.items()}
        return evolve(checkpoint, optimizer=evolve(optimizer, state=state))


class ChangesADtype(RowsReader):
    def join(self, slices, shape):
        tensor = super().join(slices, shape)
        return tensor.cast("float32") if tensor.dtype.name == "bfloat16" else tensor


class ClaimsExtraState(RowsWriter):
    abilities = evolve(RowsWriter.abilities, extra=True)


class LosesAnEntry(ClaimsExtraState):
    def __init__(self, key):
        self.key = key

    def extra(self, checkpoint):
        return {key: value for key, value in checkpoint.extra.items() if key != self.key}


class DropsScales(RowsWriter):
    def fit(self, checkpoint, target):
        return evolve(
            checkpoint, model={k: v for k, v in checkpoint.model.items() if "_scale" not in k}
        )


class WritesOneStage(RowsWriter):
    abilities = evolve(RowsWriter.abilities, axes=frozenset({"dp", "pp"}))

    def fit(self, checkpoint, target):
        held = {k: v for k, v in checkpoint.model.items() if target.layout.holds(k, 0)}
        return evolve(checkpoint, model=held)


class MakesAllTrained(RowsReader):
    def read(self, location, options):
        checkpoint = super().read(location, options)
        return evolve(checkpoint, roles=dict.fromkeys(checkpoint.model, kit.Role("trained")))


class ClaimsEverything(RowsReader):
    def detect(self, location):
        return kit.Match(kit.Confidence.CONTAINER, "why not")


class ClaimsNothing(RowsReader):
    def detect(self, location):
        return None


class ReadsEagerly(RowsReader):
    def join(self, slices, shape):
        tensor = super().join(slices, shape)
        return kit.Tensor.from_bytes(tensor.tobytes(), tensor.dtype, shape)


class CountsItsRuns(RowsWriter):
    runs = 0

    def index(self, facts):
        self.runs += 1
        return {**facts, "run": self.runs}


class LeavesOldRanks(RowsWriter):
    def plan(self, checkpoint, target):
        return evolve(super().plan(checkpoint, target), replaces=None)


class FillsInAMissingRank(RowsReader):
    def load(self, file):
        return super().load(file if file.exists() else file.parent / "0.rows")


class Plugin:
    """The sound format, but for the part that is given."""

    def __init__(self, part=None):
        self.reader = part if isinstance(part, kit.Reader) else RowsReader()
        self.writer = part if isinstance(part, kit.Writer) else RowsWriter()

    @kit.hookimpl
    def ckptreg_readers(self):
        return [self.reader]

    @kit.hookimpl
    def ckptreg_writers(self):
        return [self.writer]
