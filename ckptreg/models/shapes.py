"""Checking a config against the tensors that it is meant to describe."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from ckptreg.errors import CkptregError, OptionError
from ckptreg.models.architecture import HF, Architecture
from ckptreg.models.config import HEAD, Config, Count, settings_in
from ckptreg.models.tables import Row, Weight, placeholders
from ckptreg.tensor import Shape, Tensor

_PREDICTION_LAYERS = "mtp_layers"


def measured(
    family: Architecture, config: Config, model: Mapping[str, Tensor], convention: str = HF
) -> Config:
    """Complete `config` from the model's shapes and names. Refuse one that contradicts them."""
    config, weights = Config(config), {weight.name: weight for weight in family.weights}
    forms: dict[tuple[Row, Shape], str] = {}
    numbered: dict[tuple[str, Row], dict[int, str]] = defaultdict(dict)
    for name, tensor in model.items():
        if found := family.tables[convention].find(name):
            forms.setdefault((found[0], tensor.shape), name)
            for key, number in found[1].items():
                numbered[key, found[0]].setdefault(number, name)
    # A size that one tensor reveals may be needed to take apart or to measure another.
    known = -1
    while known < (known := len(config)):
        for (row, shape), name in forms.items():
            counts = [family.counts.get(key) for key in row.stacked]
            _measure(config, counts, shape[row.stacked_dims], name, shape)
            for part, sizes in _part_shapes(row, shape, config, name):
                if len(wanted := weights[part].shape) != len(sizes):
                    raise OptionError(
                        f"{name} has shape {shape}, where {family.name} has {wanted}."
                    )
                _measure(config, wanted, sizes, name, shape)
    _count(family, config, numbered, weights)
    return config


def _part_shapes(row: Row, shape: Shape, config: Config, name: str) -> list[tuple[str, Shape]]:
    """The shape of each weight in a tensor. It is empty if that needs an unknown setting."""
    own = shape[: row.stacked_dims.start] + shape[row.stacked_dims.stop :]
    parts: Sequence[Tensor] = [Tensor.zeros("uint8", own)]
    try:
        for operation in row.operations:
            parts = operation.to_hf(parts, config)
    except OptionError:
        return []
    except CkptregError:
        raise
    except (ValueError, IndexError) as error:
        raise OptionError(f"The model's settings do not fit {name}: {error}.") from error
    return [(weight, part.shape) for weight, part in zip(row.weights, parts, strict=True)]


def _measure(
    config: Config, counts: Sequence[Count | None], sizes: Shape, name: str, shape: Shape
) -> None:
    """Check each size against its count, after solving for the one setting that is unknown."""
    for count, size in zip(counts, sizes, strict=False):
        unknown = [key for key in settings_in(count) if key not in config]
        if count and len(unknown) == 1 and size:
            one, two = (Config(config, **{unknown[0]: n}).count(count) for n in (1, 2))
            config[unknown[0]] = max(1, 1 + (size - one) // (two - one))
        if (stated := config.known(count)) not in (None, size):
            raise _mismatch(f"{name} has shape {shape}, and {count} is {stated}")


def _count(
    family: Architecture,
    config: Config,
    numbered: Mapping[tuple[str, Row], Mapping[int, str]],
    weights: Mapping[str, Weight],
) -> None:
    """Count the layers and the experts, and find which layers have which blocks."""
    in_layers = {row: names for (key, row), names in numbered.items() if key == "layer"}
    # These are numbered on from the last layer, or from 0 in rows that are theirs alone.
    later = {
        number
        for row, names in in_layers.items()
        if weights[row.weights[0]].only_in == _PREDICTION_LAYERS and not row.after_layers
        for number in names
    }
    for (key, row), names in sorted(
        numbered.items(), key=lambda item: -max({-1, *item[1]} - later)
    ):
        own = names.keys() - later if key == "layer" else names.keys()
        if (
            own
            and (setting := family.counts.get(key))
            and not (key == "layer" and row.after_layers)
        ):
            config.setdefault(setting, max(own) + 1)
            if config.count(setting) <= max(own):
                found = f"there is a {key} {max(own)}, and {setting} is {config[setting]}"
                raise _mismatch(f"{found} ({names[max(own)]})")
    kinds = {row: weights[row.weights[0]] for row in in_layers if not row.after_layers}
    for setting in {weight.only_in or weight.not_in for weight in weights.values()} - {None}:
        layers = {n for row, w in kinds.items() if w.only_in == setting for n in in_layers[row]}
        config.setdefault(str(setting), sorted(layers - later))
    for row, weight in kinds.items():
        for layer in in_layers[row].keys() - later:
            if not _is_in(weight, layer, config):
                listed = weight.only_in or weight.not_in
                raise _mismatch(
                    f"there is {in_layers[row][layer]}, and {listed} are {config[str(listed)]}"
                )


def _is_in(weight: Weight, layer: int, config: Config) -> bool:
    if weight.only_in:
        return layer in config.get(weight.only_in, ())
    return layer not in config.get(weight.not_in or "", ())


def absent(family: Architecture, config: Config, model: Mapping[str, Tensor]) -> Iterator[str]:
    """The Hugging Face names that a `measured` config calls for and `model` lacks."""
    weights = {weight.name: weight for weight in family.weights}
    for row in family.tables[HF].rows:
        weight, keys = weights[row.weights[0]], placeholders(row.name)
        if weight.optional or (
            weight.name == HEAD != row.name and config.get("tie_word_embeddings")
        ):
            continue
        # Counts come from files and may be huge. One name more than the model has shows a gap.
        counts = [min(config.known(family.counts.get(k)) or 1, len(model) + 1) for k in keys]
        for numbers in product(*map(range, counts)):
            at = dict(zip(keys, numbers, strict=True))
            if _is_in(weight, at.get("layer", 0), config) and row.name.format_map(at) not in model:
                yield row.name.format_map(at)


def _mismatch(what: str) -> OptionError:
    return OptionError(
        f"The config does not describe these weights: {what}. "
        "Give the right one with -w assets=DIR, or correct it with -w config=JSON."
    )
