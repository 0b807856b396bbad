"""Giving the model a template's entries, ties and dtypes."""

from collections.abc import Collection

from attrs import evolve

from ckptreg.checkpoint import MASTER, Checkpoint, Key, Optimizer
from ckptreg.checkpoint.renaming import rename_parameters, tie_groups
from ckptreg.tensor import Tensor
from ckptreg.transforms.casting import with_dtypes
from ckptreg.transforms.like.mismatches import Mismatches
from ckptreg.transforms.tying import tied


def with_names_like(
    source: Checkpoint,
    template: Checkpoint,
    diffs: Mismatches,
    computed: Collection[str],
    records_ties: bool,
) -> Checkpoint:
    """Keep the tensors that fit the template, and add the ties and buffers that only it has."""
    model, aliases = dict(source.model), dict(source.aliases)
    for name, tie in _ties(template).items():
        if name in model:
            continue
        if twin := next((other for other in tie if other in model), None):
            model[name], aliases[name] = model[twin], aliases.get(twin, twin)
        elif name in computed:
            model[name] = template.model[name]
            diffs.add("info", "Taken from the template, as the model computes them: {}.", name)
        else:
            diffs.add("mismatch", "The source lacks {}.", name)
    source = evolve(source, model=model, aliases=aliases)

    gone, ties = set(), _ties(source)
    for name, tensor in model.items():
        if (form := template.model.get(name)) is None:
            gone.add(name)
            if name in computed or any(twin in template.model for twin in ties[name]):
                diffs.add("info", "The template does without the ties and buffers {}.", name)
            else:
                sentence = (
                    "The template lacks {}. If it has them under other names, use --rename. "
                    "--exclude would lose them, and the model would compute something else."
                )
                diffs.add("mismatch", sentence, name)
        elif problem := incompatibility(tensor, form):
            gone.add(name)
            diffs.add("mismatch", "Shapes or dtypes differ: {}.", f"{name} {problem}")
    source = rename_parameters(source, dict.fromkeys(gone))

    for alias, name in template.aliases.items():
        apart = source.aliases.get(alias, alias) != source.aliases.get(name, name)
        if apart and {alias, name} <= source.model.keys():
            source = tied(source, alias, name)
    return _with_ties_like(source, template, records_ties)


def incompatibility(tensor: Tensor, form: Tensor) -> str | None:
    """Why `tensor` cannot take the place of `form`. One float dtype can be cast to another."""
    if tensor.shape != form.shape:
        return f"is {tensor.shape} in the source and {form.shape} in the template"
    if tensor.dtype != form.dtype and {tensor.dtype.kind, form.dtype.kind} != {"float"}:
        return f"is {tensor.dtype} in the source and {form.dtype} in the template"
    return None


def _ties(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """For each name in the model, all the names of its weight."""
    alone = {name: [name] for name in checkpoint.model}
    return alone | {name: tie for tie in tie_groups(checkpoint) for name in tie}


def _with_ties_like(source: Checkpoint, template: Checkpoint, records_ties: bool) -> Checkpoint:
    """Undo the ties that the template lacks, and move a tie's state to the name that it trains."""
    optimized = set(template.optimizer.keys) if template.optimizer else set()
    aliases: dict[str, str] = {}
    moves: dict[Key, Key] = {}
    position = {name: index for index, name in enumerate(template.model)}
    for tie in tie_groups(source):
        names = sorted(tie, key=position.__getitem__)
        keys = [name for name in names if name in optimized]
        if records_ties or len(keys) > 1:
            aliases |= {k: template.aliases[k] for k in names if template.aliases.get(k) in tie}
        else:
            aliases |= dict.fromkeys(names[1:], names[0])
        if source.optimizer and len(stateful := source.optimizer.state.keys() & tie) == 1:
            moves[stateful.pop()] = (keys or names)[0]
    optimizer = source.optimizer and source.optimizer.rekeyed(lambda key: moves.get(key, key))
    return evolve(source, aliases=aliases, optimizer=optimizer)


def with_dtypes_like(source: Checkpoint, template: Checkpoint, diffs: Mismatches) -> Checkpoint:
    """Give the weights the template's dtypes, and masters where the template has them.

    Both are made from the most precise values that the source has.
    """
    optimizer, model = source.optimizer or Optimizer(), dict(source.model)
    masters, wanted = optimizer.masters, (template.optimizer or Optimizer()).masters
    state = {k: {n: v for n, v in s.items() if n != MASTER} for k, s in optimizer.state.items()}
    for name, tie in _ties(source).items():
        if name in source.aliases:
            continue
        weight = source.model[name]
        master = next((masters[k] for k in tie if k in masters), None)
        owner = next((key for key in tie if key in wanted), None)
        if owner:
            state.setdefault(owner, {})[MASTER] = master or weight
            if master is None:
                diffs.add_cast("info", "The master weights of {} are made from the weights.", name)
        if master and weight.dtype != template.model[name].dtype:
            model.update(dict.fromkeys(tie, master))
            diffs.add_cast("info", "The weights of {} are the source's master weights.", name)
        elif master and not owner:
            diffs.add_cast("dropped", "The template has no place for the masters of {}.", name)
    source = evolve(source, model=model, optimizer=evolve(optimizer, state=state))
    return with_dtypes(source, {name: template.model[name].dtype for name in model})
