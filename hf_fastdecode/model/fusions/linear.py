"""Linear layers as lazy GEMMs. A GEMM absorbs its LoRA adapters and casts, and GEMMs on one input share a launch.

Each rule returns None where it does not apply.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional

from ...ops.checks import KERNEL_DTYPES
from ...ops.device_profile import profile_of
from ...ops.linear import Adapter, Layer, fit_one_launch
from ..formats import bitsandbytes, torchao
from ..formats.weights import Packed
from ..observations import Observations
from ..patched.stand_ins import Opaque
from ..step import Step
from .lazy import Cast, Lazy, Maker, Product, Update, forced, form_of

# Beyond so many rows cuBLAS is quicker on plain weights. Where the kernel has no tensor cores, that is so beyond one.
_MOST_ROWS, _MOST_ROWS_IN_PARTS = 128, 64
_MOST_QUANTISED_ROWS_IN_PARTS = 512  # More fill the chip by themselves.
_HIGHEST_RANK, _FEWEST_FLOAT32 = 256, 2**18
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _rows(tensor: torch.Tensor) -> int:
    return tensor.numel() // tensor.shape[-1]


def _source_of(tensor: torch.Tensor) -> torch.Tensor:
    return form_of(tensor).source if type(form_of(tensor)) is Cast else tensor


def _share_inputs(first: Product, second: Product) -> bool:
    return first.inputs is second.inputs and first.dtype == second.dtype


def _inputs_of(product: Product) -> torch.Tensor:
    """The kernel multiplies several rows in their own dtype, and one row in float32."""
    return product.inputs.to(product.dtype) if _rows(product.inputs) > 1 else product.inputs


def _is_not_worth_compiling(product: Product) -> bool:
    """On several rows of float32 the kernel gains by using tensor cores, which counts only for a large weight."""
    is_small = product.layer.is_bare and product.layer.weight.numel() < _FEWEST_FLOAT32
    return is_small and product.dtype == torch.float32 and _rows(product.inputs) > 1


def _multiplied(inputs: torch.Tensor, layer: Layer, dtype: torch.dtype) -> torch.Tensor:
    """Applies the layer with PyTorch, in this dtype whether or not autocast is on."""
    with torch.autocast(inputs.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.to(dtype)
        return functional.linear(inputs.to(dtype), layer.weight.to(dtype), bias)


class Products:
    def __init__(
        self,
        observations: Observations,
        step: Step,
        maker: Maker,
        cast: Callable[[Any, torch.dtype], torch.Tensor],
        projections: ModuleType,
    ) -> None:
        """`cast` gives a tensor's values in a narrower dtype."""
        self._observations, self._tokens, self._maker, self._cast = observations, step.tokens.shape, maker, cast
        self._projections = projections
        self._most_rows = _MOST_ROWS if profile_of(step.tokens.device).has_tensor_cores else 1
        self.last_cast: tuple[torch.Tensor, torch.Tensor] | None = None  # a source and its values

    def _lazy(self, product: Product, dtype: torch.dtype) -> Lazy:
        inputs, shape = product.inputs, (*product.inputs.shape[:-1], product.layer.size)
        return self._maker.lazy(inputs, lambda: self._project(product, dtype), product, shape=shape, dtype=dtype)

    def _siblings(self, product: Product) -> list[Lazy]:
        """The other pending GEMMs on the same inputs, as the keys' and values' are for the queries'."""
        products = (each for each in self._maker.pending() if type(each.form) is Product and each.form is not product)
        return [each for each in products if _share_inputs(form_of(each), product)]

    def _project(self, product: Product, dtype: torch.dtype) -> torch.Tensor:
        """Computes a GEMM, and up to two of its siblings in the same launch."""
        inputs, layers, others = _inputs_of(product), [product.layer], []
        is_small = _is_not_worth_compiling(product)
        for each in () if is_small else self._siblings(product):
            if len(layers) < 3 and each.dtype == dtype and fit_one_launch([*layers, form_of(each).layer]):
                layers.append(form_of(each).layer)
                others.append(each)
        is_half = product.layer.is_bare and product.layer.weight.dtype == inputs.dtype != torch.float32
        if is_small or (not others and is_half and _rows(inputs) > 1 and product.layer.size % 8 == 0):
            return _multiplied(inputs, product.layer, inputs.dtype).to(dtype)
        result, *rest = self._projections.project(inputs, layers, dtype)
        for lazy, value in zip(others, rest, strict=True):
            lazy.settle(value)
        return result

    def _is_multiplied(self, given: torch.Tensor) -> bool:
        """Whether a GEMM on these inputs is pending, so that another layer on them may be its adapter."""
        source = _source_of(given)
        return any(type(each.form) is Product and each.form.source is source for each in self._maker.pending())

    def _narrowed(self, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if dtype in (source.dtype, torch.float32):
            return forced(source)
        if not self.last_cast or self.last_cast[0] is not source or self.last_cast[1].dtype != dtype:
            self.last_cast = source, self._cast(source, dtype)
        return self.last_cast[1]

    def _product(self, given: torch.Tensor, layer: Layer | None, dtype: torch.dtype) -> Lazy | None:
        if layer is None or dtype not in KERNEL_DTYPES:
            return None
        takes_any_number = layer.quantisation is not None and dtype != torch.float32 and self._most_rows > 1
        if _rows(given) > self._most_rows and not takes_any_number:
            return None
        if layer.bias is not None and (type(layer.bias) not in _PLAIN or not layer.bias.is_contiguous()):
            return None
        source = _source_of(given)
        return self._lazy(Product(source, self._narrowed(source, dtype), layer, dtype), dtype)

    def _update(self, hidden: torch.Tensor, up: torch.Tensor, dtype: torch.dtype) -> Lazy:
        first = form_of(hidden)
        update, shape = Update(first.source, Adapter(first.layer.weight, up)), (*hidden.shape[:-1], len(up))
        return self._maker.lazy(
            hidden, lambda: _multiplied(forced(hidden), Layer(up), dtype), update, shape=shape, dtype=dtype
        )

    def linear(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Lazy | None:
        if type(input) is Opaque or not input.ndim or weight.shape[1:] != input.shape[-1:]:
            return None
        device, dtypes = input.device.type, {each.dtype for each in (input, weight, bias) if each is not None}
        is_autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_autocast else input.dtype
        if type(weight) is Packed:
            return self._product(input, weight.read()._replace(bias=bias), dtype)
        if type(weight) not in _PLAIN:
            return self._product(input, torchao.read(weight, bias), dtype) if dtypes == {dtype} else None
        if input.ndim != 3 or not weight.is_contiguous() or not dtypes <= {*(KERNEL_DTYPES * is_autocast), dtype}:
            return None
        first = form_of(input)
        is_low_rank = type(first) is Product and first.layer.is_bare and first.layer.size <= _HIGHEST_RANK
        if is_low_rank and first.layer.bias is None and bias is None:
            return self._update(input, weight, dtype)
        # A prefill goes to cuBLAS, unless that would take a cast copy of the weight.
        if input.shape[2] % 8 or (input.shape[1] > 1 and weight.dtype == dtype and not self._is_multiplied(input)):
            return None
        return self._product(input, Layer(weight, bias), dtype)

    def four_bit(self, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> Lazy | None:
        layer = bitsandbytes.read(self._observations, *args, **kwargs)
        fits = layer is not None and inputs.shape[-1] == layer.depth
        return self._product(inputs, layer, inputs.dtype) if fits else None

    def cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> Lazy | None:
        form = form_of(tensor)
        if type(tensor) is Opaque or tensor.dtype not in KERNEL_DTYPES or dtype not in KERNEL_DTYPES:
            return None
        if type(form) is Product:  # Inputs that were only widened need not be, if the result is narrowed again.
            return self._lazy(form._replace(dtype=dtype if dtype == form.inputs.dtype else form.dtype), dtype)
        if type(form) is not Update:
            if tensor.ndim != 3 or tensor.shape[:2] != self._tokens or _rows(tensor) > self._most_rows:
                return None
            form = Cast(tensor)
        return self._maker.lazy(tensor, lambda: forced(tensor).to(dtype), form, dtype=dtype)

    def clone(self, tensor: torch.Tensor) -> Lazy | None:
        form = form_of(tensor)
        return self._lazy(form._replace(), tensor.dtype) if type(form) is Product else None

    def scale(self, tensor: torch.Tensor, factor: Any) -> Lazy | None:
        update = form_of(tensor)
        if type(update) is not Update or not isinstance(factor, int | float):
            return None
        adapter = update.adapter._replace(scale=update.adapter.scale * factor)
        return self._maker.lazy(tensor, lambda: forced(tensor) * factor, update._replace(adapter=adapter))

    def add(self, first: torch.Tensor, second: Any) -> Lazy | None:
        product, update = form_of(first), form_of(second)
        if type(product) is not Product or type(update) is not Update:
            return None
        layer = product.layer._replace(adapters=(*product.layer.adapters, update.adapter))
        if product.source is not update.source or first.shape != second.shape or not fit_one_launch([layer]):
            return None
        return self._lazy(product._replace(layer=layer), torch.promote_types(first.dtype, second.dtype))

    def gated(self, gates: torch.Tensor, ups: torch.Tensor, *, gelu: bool) -> torch.Tensor | None:
        first, second = form_of(gates), form_of(ups)
        if type(first) is not Product or type(second) is not Product or not _share_inputs(first, second):
            return None
        is_reordered = first.layer.is_reordered
        if (
            is_reordered
            or not fit_one_launch([first.layer, second.layer])
            or all(map(_is_not_worth_compiling, (first, second)))
        ):
            return None
        return self._projections.project_gated(_inputs_of(first), first.layer, second.layer, gates.dtype, gelu=gelu)

    def in_parts(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A pending GEMM's split-K parts, for the next norm to add up."""
        product = form_of(tensor)
        if type(product) is not Product or _is_not_worth_compiling(product) or self._siblings(product):
            return None
        is_half = product.layer.is_bare and product.layer.weight.dtype != torch.float32
        if _rows(tensor) > (_MOST_ROWS_IN_PARTS if is_half else _MOST_QUANTISED_ROWS_IN_PARTS):
            return None
        return self._projections.project_in_parts(_inputs_of(product), product.layer)
