"""Leaves the additions to a model's residual stream to the norm that follows each, which does both in one launch."""

import torch

from ..ops import layers


class Pending:
    """A sum that passes through the model's code in place of a tensor.

    It can only be added to and normalised. Code that does anything else raises, and the model's own forward runs.
    """

    def __init__(self, parts: torch.Tensor, dtype: torch.dtype, residual: torch.Tensor | None = None) -> None:
        """`parts` are added up along their first dimension and rounded to `dtype`, before any `residual` is added."""
        self._parts, self._dtype, self._residual = parts, dtype, residual

    @classmethod
    def of(cls, value: "torch.Tensor | Pending") -> "Pending":
        return value if isinstance(value, Pending) else cls(value[None], value.dtype)

    @property
    def dtypes(self) -> set[torch.dtype]:
        """Under autocast there are two."""
        return {self._dtype} if self._residual is None else {self._dtype, self._residual.dtype}

    def _settle(self, total: torch.Tensor) -> torch.Tensor:
        self._parts, self._dtype, self._residual = total[None], total.dtype, None
        return total

    def tensor(self) -> torch.Tensor:
        total = (self._parts[0] if len(self._parts) == 1 else self._parts.sum(0)).to(self._dtype)
        return self._settle(total if self._residual is None else self._residual + total)

    def __add__(self, other: "Pending") -> "Pending":
        return other.__radd__(self.tensor())

    def __radd__(self, residual: torch.Tensor) -> "Pending":
        branch = self if self._residual is None else Pending.of(self.tensor())
        return Pending(branch._parts, branch._dtype, residual)

    def normalised(self, weight: torch.Tensor, epsilon: float, *, around_one: bool) -> torch.Tensor:
        """The `weight` must be of the sum's one dtype."""
        result, total = layers.rms_norm(self._parts, self._residual, weight, epsilon, around_one=around_one)
        if total is not None:
            self._settle(total)
        return result
