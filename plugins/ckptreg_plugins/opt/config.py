"""An OPT model's settings, from metaseq's `cfg` or Hugging Face's `config.json`."""

import json
from collections.abc import Mapping
from typing import Any

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint


def metaseq_settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The flags in `cfg.model`, or none."""
    return kit.settings_of(kit.settings_of(checkpoint.extra.get("cfg")).get("model"))


def attention_heads(checkpoint: Checkpoint) -> int | None:
    heads = metaseq_settings(checkpoint).get("decoder_attention_heads")
    if heads is None and (file := checkpoint.side_files.get("config.json")):
        with kit.parsing(file.name, "a model config"):
            heads = json.loads(file.read()).get("num_attention_heads")
    return heads if type(heads) is int and heads > 0 else None
