"""Gives each row its own cache length, where the rows of a step have several.

Models such as BART work their positions out from `get_seq_length()`, which is one number for the batch. `Lengths` looks
like that number but holds one for each row, and runs each op on it under `torch.vmap`. As soon as a result has a
dimension for the step's rows, each row takes the result of its own length, which gives an ordinary tensor again.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ...fallbacks import Unsupported, UnsupportedStep
from ..reasons import caller
from .stand_ins import METADATA


def _one_length() -> Unsupported:
    return UnsupportedStep(f"{caller()} takes all rows to be of one length")


def _by_row(results: torch.Tensor) -> torch.Tensor | None:
    """Picks for each row the result of its own length, if the results are a step's positions or vectors."""
    rows, shape = len(results), results.shape[1:]
    is_vectors = results.is_floating_point() and len(shape) > 2
    if shape[:2] == (rows, 1) and (is_vectors or (len(shape) == 2 and not results.is_floating_point())):
        return results.diagonal().movedim(-1, 0).contiguous()
    return results[:, 0] if is_vectors and shape[:2] == (1, 1) else None


class Lengths(torch.Tensor):
    """It has the shape of one entry of `each`, and stands for all of them."""

    each: torch.Tensor

    @staticmethod
    def __new__(cls: type, each: torch.Tensor) -> "Lengths":
        self: Any = torch.Tensor._make_wrapper_subclass(cls, each.shape[1:], dtype=each.dtype, device=each.device)
        self.each = each
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        mapped = [each for each in tree_leaves((args, kwargs)) if type(each) is cls]

        def for_one(*values: torch.Tensor) -> Any:
            given = iter(values)
            own_args, own_kwargs = tree_map_only(cls, lambda _: next(given), (args, kwargs or {}))
            return function(*own_args, **own_kwargs)

        try:
            results = torch.vmap(for_one)(*(each.each for each in mapped))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise _one_length() from error
        return cls(results) if (by_row := _by_row(results)) is None else by_row

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise _one_length()
