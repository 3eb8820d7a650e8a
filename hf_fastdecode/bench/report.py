"""Presents results."""

import platform
from importlib import metadata
from typing import Any

import torch

from .. import __version__
from ..ops import backend

Row = dict[str, Any]


def environment(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"
    chosen = backend.choose(device).name
    packages = ["torch", "transformers", *(["triton"] if chosen == "triton" else [])]
    versions = {package: metadata.version(package) for package in packages}
    return {"device": name, "backend": chosen, "hf_fastdecode": __version__, **versions}


def _cell(value: Any) -> str:
    if isinstance(value, float) and 0.99 < value < 1:  # such as a top-p of 0.999
        return f"{value:.3f}"
    if isinstance(value, float):
        return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return "" if value is None else str(value).replace("|", "\\|")


def table(rows: list[Row]) -> str:
    """As Markdown that also reads well in a terminal."""
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    lines = [[name.replace("_", " ") for name in names], *([_cell(row[name]) for name in names] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ":" for width in widths])
    return "\n".join(f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines)
