"""The write options that concern the model and not the format. Every writer has them."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from ckptreg.errors import CkptregError, OptionError
from ckptreg.options import option
from ckptreg.storage.location import Location

KEEP = "keep"


def _settings(given: Any) -> Mapping[str, Any]:
    try:
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        elif isinstance(given, str | os.PathLike):
            given = Location.of(given).read_json()
    except CkptregError:
        raise
    except (ValueError, RecursionError) as error:
        raise OptionError(f"Option config is not valid JSON: {error}.") from error
    if not isinstance(given, Mapping):
        raise OptionError("""Option config takes a JSON object, such as '{"rope_theta": 1e4}'.""")
    return given


@frozen(kw_only=True)
class ModelOptions:
    names: str | None = option(
        None,
        "The naming convention to write, such as hf or meta, or keep. By default, the format's.",
    )
    source_names: str | None = option(None, "The source's convention, where names cannot tell it.")
    assets: str | None = option(None, "A folder with the model's config and tokenizer.", str)
    config: Mapping[str, Any] | None = option(
        None, "Settings that outrank the config's, as a JSON object or a file of one.", _settings
    )
    rope_theta: float | None = option(None, "The base of the rotary embedding.")

    def __attrs_post_init__(self) -> None:
        if self.rope_theta is not None and not 0 < self.rope_theta < math.inf:
            raise OptionError(f"rope_theta must be a positive number, not {self.rope_theta}.")

    @property
    def settings(self) -> dict[str, Any]:
        """All the settings that the options state, under the names of `config.json`."""
        theta = {} if self.rope_theta is None else {"rope_theta": self.rope_theta}
        return {**(self.config or {}), **theta}
