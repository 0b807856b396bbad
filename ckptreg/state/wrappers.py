"""The name segments that DDP, FSDP, `torch.compile` and activation checkpointing add."""

from collections.abc import Iterable

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def unwrapped(saved_names: Iterable[str]) -> dict[str, str]:
    """Each saved name's plain name. If two would become one, all are left as they are."""
    plain = {}
    for saved in saved_names:
        *modules, last = saved.split(".")
        plain[saved] = ".".join([*(part for part in modules if part not in _WRAPPERS), last])
    # DDP's segment is also an ordinary name, so it counts only where it leads every key.
    while plain and all(name.startswith("module.") for name in plain.values()):
        plain = {saved: name.removeprefix("module.") for saved, name in plain.items()}
    return plain if len(set(plain.values())) == len(plain) else {saved: saved for saved in plain}
