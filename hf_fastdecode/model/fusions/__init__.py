"""Kernel fusion for a step. In a replayed decode step, launches are most of the cost.

Linear layers, additions, norms, activations and RoPE return lazy tensors, which record the op without running it. The
op that needs the values sees what was recorded, and launches one kernel for all of it. For example, `norm(residual +
x)` becomes one launch. Rules go by what a module computes, and never by its name or its model's.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...ops.checks import KERNEL_DTYPES
from ...ops.norms import Norm
from ..attention import Vectors
from ..formats import bitsandbytes
from ..observations import Observations
from ..patched.attending import by_token
from ..patched.stand_ins import METADATA, Opaque
from ..patched.variants import recall
from ..step import Step
from . import recognition
from .backends import fused_ops_for
from .lazy import Activated, Lazy, Maker, NormedRotated, Parts, Product, Sum, forced, form_of, is_pending
from .linear import Products
from .recurrent import Recurrent

_MOST_PARTS = 16  # that a norm adds up
_PLAIN = (bool, int, float, str, type(None))
_WRITING = {"__setitem__", "data_ptr", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow"))}


def _alike(first: Any, second: Any) -> bool:
    """Whether both are float (row, token, size) tensors of one shape. Their dtypes may differ, as under autocast."""
    if not all(isinstance(each, torch.Tensor) and type(each) is not Opaque for each in (first, second)):
        return False
    same = (first.shape, first.device) == (second.shape, second.device)
    return same and first.ndim == 3 and first.is_floating_point() and second.is_floating_point()


def _is_gate_for(inputs: Any, gates: Any) -> bool:
    are_plain = all(type(each) in (torch.Tensor, Lazy) for each in (inputs, gates))
    return are_plain and (inputs.shape, inputs.dtype) == (gates.shape, gates.dtype)


def _may_write(function: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _WRITING or "out" in kwargs or bool(kwargs.get("inplace"))


def _is_foldable(norm: Norm | None) -> bool:
    """Whether the attention kernel can apply this norm."""
    return norm is None or (not norm.centred and norm.bias is None)


class Fuser(TorchFunctionMode):
    """Intercepts the PyTorch functions of one step. A rule that returns None leaves its op to PyTorch."""

    def __init__(self, observations: Observations, step: Step, backend: str) -> None:
        super().__init__()
        maker, (self._layers, projections) = Maker(), fused_ops_for(backend)
        self._observations, self._lazy, self._pending = observations, maker.lazy, maker.pending
        self.recurrent = Recurrent(observations, step, lambda: forced(maker.pending()))
        # A cycle would keep the step's tensors, and so its graph's pool, until a garbage collection.
        narrowed = functools.partial(Fuser._narrowed, weakref.proxy(self))
        self._products = Products(observations, step, maker, narrowed, projections)
        self._doubled: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # angles, by their `id`
        self.writes = 0  # ops that may have changed a tensor in place

    def settle(self) -> None:
        """Computes all that is pending, before other code may write into what that reads."""
        with torch._C.DisableTorchFunction():
            forced(self._pending())
        self._products.last_cast = None
        self._doubled.clear()

    def _readers_of(self, target: Any) -> list[Lazy]:
        """The lazy tensors that must be computed before `target` is written to.

        A pending sum will get memory of its own, so lazy tensors that were made before it cannot read it.
        """
        pending = self._pending()
        if type(form_of(target)) is Sum:
            return list(itertools.dropwhile(lambda each: each is not target, pending))
        return pending

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in METADATA:
            return function(*args, **kwargs)
        if (rule := _RULES.get(function.name() if type(function) is torch._ops.OpOverload else function)) is not None:
            with torch._C.DisableTorchFunction():
                if (result := rule(self, function, *args, **kwargs)) is not None:
                    return result
        elif function is torch.Tensor.copy_ and self.recurrent.is_replaced(*args[:2]):
            return args[0]
        elif _may_write(function, kwargs):
            forced(self._readers_of(args[0] if args and "out" not in kwargs else None))
            self._products.last_cast, self.writes = None, self.writes + 1
        return function(*forced(args), **forced(kwargs))

    def _linear(self, _: Any, *args: Any, **kwargs: Any) -> Any:
        return self._products.linear(*args, **kwargs)

    def _four_bit(self, _: Any, *args: Any, **kwargs: Any) -> Any:
        return self._products.four_bit(*args, **kwargs)

    def _clone(self, _: Any, tensor: torch.Tensor, **options: Any) -> Any:
        if options:
            return None
        return self._products.clone(tensor) if (state := self.recurrent.clone(tensor)) is None else state

    def _add(self, _: Any, first: Any, second: Any = None, **options: Any) -> Any:
        if options or not _alike(first, second):
            return None
        if (adapted := self._products.add(first, second)) is not None:
            return adapted
        branch, residual = (first, second) if type(form_of(first)) in (Product, Parts) else (second, first)
        residual, dtype = forced(residual), torch.promote_types(first.dtype, second.dtype)
        return self._lazy(first, lambda: residual + forced(branch), Sum(branch, residual), dtype=dtype)

    def _multiply(self, function: Any, first: Any, second: Any = None, **options: Any) -> Any:
        if options:
            return None
        if (scaled := self._products.scale(first, second)) is not None:
            return scaled
        if type(second) in (int, float) and is_pending(first):
            return self._lazy(first, lambda: forced(first) * second)
        active, ups = (first, second) if type(form_of(first)) is Activated else (second, first)
        if type(form_of(active)) is not Activated or not _alike(first, second) or first.dtype != second.dtype:
            return None
        gates, gelu = active.form
        fused = self._products.gated(gates, ups, gelu=gelu)
        return self._layers.gate(forced(gates), forced(ups), gelu=gelu) if fused is None else fused

    def _view(self, function: Any, tensor: Any, *args: Any, **options: Any) -> Any:
        if options or not is_pending(tensor) or any(isinstance(each, torch.dtype | torch.Tensor) for each in args):
            return None
        form: Any = tensor.form if type(tensor.form) is Parts and function is not torch.Tensor.transpose else None
        if type(tensor.form) is NormedRotated and function is torch.Tensor.transpose and sorted(args) == [1, 2]:
            raw = self._view(function, tensor.form.raw, *args)
            raw = function(forced(tensor.form.raw), *args) if raw is None else raw
            form = tensor.form._replace(raw=raw, head_axis=3 - tensor.form.head_axis) if tensor.ndim == 4 else None
        shape = function(torch.empty(tensor.shape, device="meta"), *args).shape
        return self._lazy(tensor, lambda: function(forced(tensor), *args), form, shape=shape)

    def _to(self, _: Any, tensor: torch.Tensor, *targets: Any, **options: Any) -> Any:
        targets += (options.pop("dtype"),) if "dtype" in options else ()
        if options or not all(type(each) in (torch.dtype, torch.device) for each in targets):
            return None
        changes = [each for each in targets if each not in (tensor.dtype, tensor.device)]
        if len(changes) == 1 and type(changes[0]) is torch.dtype:
            return self._products.cast(tensor, changes[0])
        return None if changes else tensor

    def _dropout(
        self, _: Any, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        return None if p and training else input

    def _normalise(self, inputs: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
        """The same launch also computes a pending residual addition, and sums the parts of a split-K GEMM."""
        branch, residual = form_of(inputs) if type(form_of(inputs)) is Sum else (inputs, None)
        if type(form_of(branch)) is Parts:
            parts = form_of(branch).parts.view(-1, *branch.shape)
        elif (parts := self._products.in_parts(branch)) is None:
            parts = forced(branch)[None]
        result, total = self._layers.normalise(parts, residual, norm, inputs.dtype, out_dtype=dtype)
        if is_pending(inputs):
            inputs.settle(total)  # type: ignore[attr-defined]
        return result

    def _narrowed(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        form = form_of(tensor)
        if type(form) is NormedRotated and form.norm is not None and form.angles is None:
            return self._normalise(form.raw, form.norm, dtype)
        return forced(tensor).to(dtype)

    def add_up(self, parts: torch.Tensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            parts = forced(parts).contiguous()
            return self._lazy(parts[0], lambda: parts.sum(0), Parts(parts) if len(parts) <= _MOST_PARTS else None)

    def apply(self, function: Callable[..., Any], module: Any, index: int, args: tuple[Any, ...]) -> Any:
        """In place of the forward of the model's `index`th module, if that is a norm, a gated one or an activation."""
        with torch._C.DisableTorchFunction():
            inputs: Any = args[0] if len(args) == 1 or (len(args) == 2 and _is_gate_for(*args)) else None
            if type(inputs) not in (torch.Tensor, Lazy) or not inputs.is_floating_point() or inputs.ndim < 2:
                return None
            parameters = {name: each for name, each in module._parameters.items() if each is not None}
            dtypes = [each.dtype for each in (inputs, *parameters.values())]
            if not set(dtypes) <= set(KERNEL_DTYPES):
                return None
            own = [(name, each) for name, each in vars(module).items() if name[0] != "_" and name != "forward"]
            settings = (each if type(each[1]) in (*_PLAIN, tuple) else index for each in own)
            shapes = ((name, each.shape) for name, each in parameters.items())
            key = (function, type(module), len(args), inputs.ndim, inputs.shape[-1], *dtypes, *shapes, *settings)
            recognise = recognition.leaf if len(args) == 1 else recognition.gated_norm
            found = recall(self._observations.leaf_modules, key, lambda: recognise(function, module, inputs))
            if isinstance(found, recognition.Normalisation):
                norm, dtype = found.norm._replace(**parameters), found.dtype
                if len(args) == 2:
                    values, gates = forced(args)
                    return self._layers.normalise(values[None], None, norm, inputs.dtype, gates, dtype)[0]
                form = NormedRotated(inputs, norm)
                return self._lazy(inputs, lambda: self._normalise(inputs, norm, dtype), form, dtype=dtype)
            if found is None or vars(module).get("inplace"):
                return None
            activation = recognition.ACTIVATIONS[found.gelu]
            return self._lazy(inputs, lambda: activation(forced(inputs)), Activated(inputs, found.gelu))

    def _twice(self, angles: torch.Tensor) -> torch.Tensor:
        if id(angles) not in self._doubled:
            self._doubled[id(angles)] = angles, torch.cat([angles, angles], -1)
        return self._doubled[id(angles)][1]

    def rotate(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Replaces a RoPE function, which takes queries or keys or both, and then cosines and sines."""
        with torch._C.DisableTorchFunction():
            ranks = tuple(each.ndim for each in args if isinstance(each, torch.Tensor))
            vectors, angles, rest = args[: len(ranks) - 2], args[len(ranks) - 2 : len(ranks)], args[len(ranks) :]
            if ranks not in ((4, 3, 3), (4, 4, 3, 3)) or any(
                type(each) not in _PLAIN for each in (*rest, *kwargs.values())
            ):
                return None

            def call(*tensors: torch.Tensor) -> Any:
                return function(*tensors, *rest, **kwargs)

            kinds = ((each.shape[-1], each.dtype) for each in (*vectors, *angles))
            key = (function, *kinds, *rest, *kwargs.items())
            found = recall(
                self._observations.rope_functions, key, lambda: recognition.rotation(call, vectors, angles[0])
            )
            if found is None:
                return None
            angles, own = forced(angles), functools.cache(lambda: call(*forced(vectors), *angles))
            whole: Any = angles if found.repeats == 1 else tuple(map(self._twice, angles))
            results = []
            for index, (each, dtype) in enumerate(zip(vectors, found.dtypes, strict=True)):
                form = form_of(each)
                if type(form) is not NormedRotated or form.angles is not None or not _is_foldable(form.norm):
                    form = NormedRotated(each)
                make = own if len(vectors) == 1 else lambda index=index: own()[index]
                results.append(
                    self._lazy(each, make, form._replace(angles=whole, head_axis=found.head_axis), dtype=dtype)
                )
            return results[0] if len(vectors) == 1 else tuple(results)

    def vectors(self, tensor: torch.Tensor) -> Vectors:
        """The attention kernel's operand for a tensor. Where it can, the kernel applies a pending norm and RoPE."""
        with torch._C.DisableTorchFunction():
            form = form_of(tensor)
            if type(form) is not NormedRotated or not _is_foldable(form.norm) or (form.angles and form.head_axis != 1):
                return Vectors(by_token(forced(tensor)))
            rows, _, tokens, _ = tensor.shape
            angles = (each.expand(rows, tokens, -1).flatten(0, 1) for each in form.angles or ())
            return Vectors(by_token(forced(form.raw)), form.norm, *angles)


_RULES: dict[Any, Callable[..., Any]] = {
    functional.linear: Fuser._linear,
    functional.dropout: Fuser._dropout,
    bitsandbytes.OP: Fuser._four_bit,
    torch.Tensor.to: Fuser._to,
    torch.Tensor.clone: Fuser._clone,
    **dict.fromkeys((torch.Tensor.add, torch.Tensor.__add__), Fuser._add),
    **dict.fromkeys((torch.Tensor.mul, torch.Tensor.__mul__), Fuser._multiply),
    **dict.fromkeys(
        (torch.Tensor.view, torch.Tensor.reshape, torch.Tensor.transpose, torch.Tensor.contiguous), Fuser._view
    ),
}
