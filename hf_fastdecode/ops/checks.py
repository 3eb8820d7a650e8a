"""Reads settings as people type them, and refuses bad ones by name before any work starts."""

import math
import numbers
import reprlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .stage import Bias, Value

PerRow = float | Sequence[float] | np.ndarray | torch.Tensor
TokenIds = int | Sequence[int] | np.ndarray | torch.Tensor
BiasMapping = Mapping[int, float] | Mapping[str, float]
LogitBias = BiasMapping | Sequence[BiasMapping | None] | np.ndarray | torch.Tensor

MAX_VOCAB = 2**23  # kernels count tokens in float32, and a grid's second dimension has 16 bits
MAX_ROWS = 2**24
MAX_HISTORY = 2**24  # kernels compare positions in float32
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LARGEST = 1e30  # settings are applied in float32, and so are their reciprocals
_ARRAYS = (torch.Tensor, np.ndarray)


@dataclass(frozen=True)
class Range:
    description: str
    holds: Callable[[Any], Any]  # of a number or a tensor; false for NaN


FINITE = Range("a finite number", lambda x: abs(x) <= _LARGEST)
POSITIVE = Range("a finite number above 0", lambda x: (x >= 1 / _LARGEST) & (x <= _LARGEST))
POSITIVE_OR_ZERO = Range("a finite number, 0 or above", lambda x: (x == 0) | POSITIVE.holds(x))
FRACTION = Range("a number from 0 to 1", lambda x: (x >= 0) & (x <= 1))
AT_LEAST_ONE = Range("a finite number, 1 or above", lambda x: (x >= 1) & (x <= _LARGEST))
COUNT = Range("a whole number, 0 or above", lambda x: (x >= 0) & (x % 1 == 0))
POSITIVE_COUNT = Range("a whole number, 1 or above", lambda x: (x >= 1) & (x % 1 == 0))


def _refusal(name: str, wanted: str, value: object) -> str:
    return f"`{name}` must be {wanted}, but is {reprlib.repr(value)}."


def is_per_row(value: object) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def number(name: str, value: Any, allowed: Range) -> float:
    """One number for the whole batch."""
    if isinstance(value, _ARRAYS) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, float | int | numbers.Real):
        raise TypeError(_refusal(name, allowed.description, value))
    if not allowed.holds(float(value)):
        size = abs(float(value))
        extreme = _LARGEST < size < math.inf or 0 < size < 1 / _LARGEST
        hint = f" Settings are applied in float32: keep them between {1 / _LARGEST:g} and {_LARGEST:g} in size."
        raise ValueError(_refusal(name, allowed.description, value) + hint * extreme)
    return float(value)


def setting(name: str, value: Any, allowed: Range, *, trust_device: bool = False) -> Value:
    """One number, or a 1-D tensor of them.

    With `trust_device`, a tensor on an accelerator is passed on unread, because reading it would synchronise.
    """
    if trust_device and isinstance(value, torch.Tensor) and value.device.type != "cpu":
        if value.ndim != 1:
            raise ValueError(f"`{name}` on {value.device} must hold one value per row, not shape {tuple(value.shape)}.")
        return value.detach()
    if not is_per_row(value):
        return number(name, value, allowed)
    entries = value.tolist() if isinstance(value, _ARRAYS) else value
    values = [number(f"{name}[{row}]", entry, allowed) for row, entry in enumerate(entries)]
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def count(name: str, value: Any, most: int) -> int:
    checked = int(number(name, value, POSITIVE_COUNT))
    if checked > most:
        raise ValueError(f"`{name}` must be at most {most}, but is {checked}.")
    return checked


def check_length(name: str, value: Any, count: int, unit: str = "row") -> None:
    """For a checked setting or bias."""
    given = value.rows if isinstance(value, Bias) else len(value) if is_per_row(value) else None
    if given is not None and given != count:
        raise ValueError(f"`{name}` has {given} values, but needs one for each {unit}, and there are {count}.")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(_refusal(name, "True or False", value))
    return bool(value)


def token_ids(name: str, value: TokenIds | None) -> tuple[int, ...]:
    if value is None:
        return ()
    entries: Any = value if is_per_row(value) or isinstance(value, set | frozenset) else [value]
    return tuple(int(number(name, entry, COUNT)) for entry in entries)


def check_ids(name: str, ids: Any, vocab: int) -> None:
    outside = [token for token in ids if not 0 <= token < vocab]
    if outside:
        raise ValueError(f"`{name}` has id {outside[0]}, but the vocabulary's ids are 0 to {vocab - 1}.")


def filter_value(value: Any) -> float:
    return number("filter_value", value, Range("a number other than NaN", lambda x: x == x))


def seed(name: str, value: Any) -> int:
    """Takes what `torch.manual_seed` takes, and returns it as a signed 64-bit number."""
    if isinstance(value, _ARRAYS) and value.ndim == 0:
        value = value.item()
    wanted = "a whole number from -2**63 to 2**64 - 1"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(_refusal(name, wanted, value))
    if not -(2**63) <= int(value) < 2**64:
        raise ValueError(_refusal(name, wanted, value))
    return (int(value) + 2**63) % 2**64 - 2**63


def seeds(value: Any) -> torch.Tensor:
    entries = value.tolist() if isinstance(value, _ARRAYS) else value
    checked = [seed(f"seed[{row}]", entry) for row, entry in enumerate(entries)]
    return torch.tensor(checked, dtype=torch.int64, device="cpu")


def logprob_kind(name: str, value: Any) -> str | None:
    """None, "raw" or "processed"."""
    if isinstance(value, str) and value in ("raw", "processed"):
        return value
    if value is None or isinstance(value, bool | np.bool_):
        return "raw" if value else None
    raise ValueError(_refusal(name, 'True, False, "raw" or "processed"', value))


_BIAS = Range("a finite number or -inf", lambda x: x <= torch.finfo(torch.float32).max)


def _sparse_bias(entries: Any) -> dict[int, float]:
    if entries is None:
        return {}
    if not isinstance(entries, Mapping):
        raise TypeError(_refusal("logit_bias", "a mapping from id to value, a list of those, or a tensor", entries))
    bias: dict[int, float] = {}
    for key, value in entries.items():
        if isinstance(key, str) and not key.strip().isdecimal():
            raise ValueError(f"`logit_bias` has the key {key!r}, but its keys must be token ids, 0 or above.")
        token = int(number("logit_bias id", int(key) if isinstance(key, str) else key, COUNT))
        if token in bias:
            raise ValueError(f"`logit_bias` has id {token} twice.")
        bias[token] = number(f"logit_bias[{key!r}]", value, _BIAS)
    return bias


def logit_bias(value: LogitBias | None, *, trust_device: bool = False) -> Bias | None:
    if value is None:
        return None
    if isinstance(value, list | tuple) and value and all(isinstance(row, torch.Tensor | np.ndarray) for row in value):
        if len({tuple(row.shape) for row in value}) > 1:
            raise ValueError("The rows of a dense `logit_bias` must all have the vocabulary's length.")
        value = torch.stack([torch.as_tensor(row) for row in value])
    if isinstance(value, _ARRAYS):
        dense = torch.as_tensor(value).detach()
        if dense.dtype == torch.bool:
            warnings.warn("A boolean `logit_bias` is no mask: True adds 1. Ban tokens with -inf.", stacklevel=2)
        dense = dense.float()
        if dense.ndim not in (1, 2):
            raise ValueError(f"A dense `logit_bias` must be (vocabulary,) or (rows, vocabulary), not {value.shape}.")
        if not (trust_device and dense.device.type != "cpu") and not _BIAS.holds(dense).all():
            raise ValueError(f"Every value of `logit_bias` must be {_BIAS.description}.")
        return Bias(dense=torch.atleast_2d(dense), rows=len(dense) if dense.ndim == 2 else None)
    if isinstance(value, list | tuple):
        return Bias(sparse=tuple(map(_sparse_bias, value)), rows=len(value))
    sparse = _sparse_bias(value)
    return Bias(sparse=(sparse,)) if sparse else None


def check_bias_fits(bias: Bias, vocab: int) -> None:
    if bias.dense is not None and bias.dense.shape[1] != vocab:
        raise ValueError(f"A dense `logit_bias` needs {vocab} columns, one per id, but has {bias.dense.shape[1]}.")
    for row in bias.sparse:
        check_ids("logit_bias", row, vocab)


def check_logits(name: str, logits: Any, dims: tuple[int, ...] = (2,)) -> None:
    if not isinstance(logits, torch.Tensor) or not logits.is_floating_point():
        raise TypeError(f"`{name}` must be a floating-point tensor, but is {getattr(logits, 'dtype', type(logits))}.")
    shape = logits.shape
    if len(shape) not in dims:
        raise ValueError(f"`{name}` must have {' or '.join(map(str, dims))} dimensions, but has shape {tuple(shape)}.")
    if not 1 <= shape[-1] <= MAX_VOCAB:
        raise ValueError(f"`{name}` must have 1 to {MAX_VOCAB} columns, but has {shape[-1]}.")
    if shape.numel() > MAX_ROWS * shape[-1]:
        raise ValueError(f"`{name}` must have at most {MAX_ROWS} rows, but has shape {tuple(shape)}.")


def history(name: str, value: Any) -> torch.Tensor:
    """Each row's ids so far."""
    ids = integer_tensor(name, value, (2,))
    if ids.shape[1] > MAX_HISTORY:
        raise ValueError(f"`{name}` must have at most {MAX_HISTORY} ids a row, but has {ids.shape[1]}.")
    return ids


def past_limits(rows: int, vocab: int, length: int) -> str | None:
    """What is too large for the kernels, if anything is."""
    for size, limit, unit in (
        (vocab, MAX_VOCAB, "tokens"),
        (rows, MAX_ROWS, "rows"),
        (length, MAX_HISTORY, "ids a row"),
    ):
        if size > limit:
            return f"they take at most {limit} {unit}, not {size}"
    return None


def integer_tensor(name: str, value: Any, dims: tuple[int, ...]) -> torch.Tensor:
    if isinstance(value, (list, tuple, np.ndarray)):
        value = torch.as_tensor(value, dtype=None if np.size(value) else torch.int64)
    if not isinstance(value, torch.Tensor) or value.is_floating_point() or value.dtype == torch.bool:
        raise TypeError(f"`{name}` must hold integers, but is {getattr(value, 'dtype', type(value))}.")
    if value.ndim not in dims:
        wanted = " or ".join(map(str, dims))
        raise ValueError(f"`{name}` must have {wanted} dimensions, but has shape {tuple(value.shape)}.")
    return value


def check_state(name: str, value: Any, like: torch.Tensor, *dtypes: torch.dtype) -> tuple[int, torch.dtype] | None:
    """For a per-row tensor that an op updates in place, so that no copy of it will do. Returns where it lies."""
    if value is None:
        return None
    wanted = f"a contiguous {' or '.join(map(str, dtypes))} tensor of shape ({len(like)},) on {like.device}"
    if not isinstance(value, torch.Tensor):
        raise TypeError(_refusal(name, wanted, value))
    if value.dtype not in dtypes or value.shape != like.shape[:1] or value.device != like.device:
        raise ValueError(f"`{name}` must be {wanted}, but is {value.dtype}, {tuple(value.shape)}, on {value.device}.")
    if not value.is_contiguous():
        raise ValueError(f"`{name}` must be {wanted}, but is not contiguous.")
    return value.data_ptr(), value.dtype
