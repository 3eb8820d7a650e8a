"""A model's local checkpoint. Nothing is downloaded."""

import bisect
import itertools
import json
import traceback
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def is_being_written() -> bool:
    """Whether this thread is in transformers' `save_pretrained`, whose config says what form the weights have."""
    callers = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None))
    return ("transformers.modeling_utils", "save_pretrained") in callers


def _local_file(model: Any, name: str) -> Path | None:
    revision = getattr(model.config, "_commit_hash", None)
    try:
        return Path(transformers.utils.cached_file(model.name_or_path, name, revision=revision, local_files_only=True))
    except (OSError, ValueError, TypeError):
        return None


def stored_quantisation(model: Any) -> dict[str, Any]:
    """The checkpoint's `quantization_config`, of which a model that was dequantised on loading keeps no trace."""
    if not model.name_or_path or (path := _local_file(model, "config.json")) is None:
        return {}
    try:
        stored = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    return stored.get("quantization_config") or (stored.get("text_config") or {}).get("quantization_config") or {}


class Checkpoint:
    def __init__(self, files: list[Path], settings: dict[str, Any]) -> None:
        opened = [safetensors.safe_open(each, "pt") for each in files]
        self._files = {key: each for each in opened for key in each.keys()}  # noqa: SIM118
        self.keys, self.block = sorted(self._files), settings.get("weight_block_size")

    @classmethod
    def of(cls, model: Any) -> "Checkpoint | None":
        if not model.name_or_path:
            return None
        settings = stored_quantisation(model)
        try:
            if (index := _local_file(model, _INDEX)) is None:
                return None if (whole := _local_file(model, _WHOLE)) is None else cls([whole], settings)
            return cls(
                [index.with_name(each) for each in set(json.loads(index.read_text())["weight_map"].values())], settings
            )
        except (OSError, ValueError, KeyError, safetensors.SafetensorError):
            return None

    @property
    def has_quantised_experts(self) -> bool:
        return any(".experts." in key and "scale" in key.rpartition(".")[2] for key in self.keys)

    def tensors(self, prefix: str) -> dict[str, torch.Tensor]:
        """Those whose names begin so, by the rest of the name."""
        later = (self.keys[at] for at in range(bisect.bisect_left(self.keys, prefix), len(self.keys)))
        keys = itertools.takewhile(lambda key: key.startswith(prefix), later)
        return {key.removeprefix(prefix): self._files[key].get_tensor(key) for key in keys}
