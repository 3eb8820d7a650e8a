"""Tells what a module or a function computes, by comparing it with the kernels' references on random float32 inputs."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...ops.norms import Norm
from ..attention.reference import rotate
from ..patched.variants import noise

ACTIVATIONS: dict[bool, Callable[[torch.Tensor], torch.Tensor]] = {  # by whether it is GELU
    False: torch.nn.functional.silu,
    True: lambda inputs: torch.nn.functional.gelu(inputs, approximate="tanh"),
}
_WIDEST_NORM = 2**15
_SCALES = 8  # rows, from so small that a norm's epsilon counts to so large that any clipping does


class Activation(NamedTuple):
    gelu: bool


class Rotation(NamedTuple):
    head_axis: int
    dtypes: tuple[torch.dtype, ...]  # of the results


def _agree(actual: Any, expected: torch.Tensor) -> bool:
    """Vector by vector, to float32's rounding."""
    if not isinstance(actual, torch.Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(((actual - expected).norm(dim=-1) <= 2e-5 * expected.norm(dim=-1)).all())


def _call(function: Callable[..., Any], module: Any, parameters: dict[str, Any], inputs: torch.Tensor) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=module._parameters | parameters)
    return function(twin, inputs.clone())


def _as_norm(function: Callable[..., Any], module: Any, inputs: torch.Tensor, dtype: torch.dtype) -> Norm | None:
    size, names = inputs.shape[-1], [name for name, each in module._parameters.items() if each is not None]
    parameters: dict[str, Any] = {name: noise(size, seed=seed).to(inputs.device) for seed, name in enumerate(names, 1)}
    actual = _call(function, module, parameters, inputs)
    epsilons = [each for each in vars(module).values() if type(each) is float and each > 0] + [1e-5, 1e-6]
    candidates = (
        Norm(epsilon, centred=centred, around_one=around_one, **parameters)
        for epsilon, centred, around_one in itertools.product(epsilons, (False, True), (False, True))
    )
    if (norm := next((each for each in candidates if _agree(actual, each(inputs))), None)) is None:
        return None
    inputs, narrow = inputs[: _SCALES - 2].to(dtype), {name: each.to(dtype) for name, each in parameters.items()}
    if (actual := _call(function, module, narrow, inputs)).dtype != dtype:
        return None
    roundings = [norm._replace(rounds_first=each) for each in (False, True)]
    return min(roundings, key=lambda each: int((each(inputs) != actual).sum()))._replace(weight=None, bias=None)


def leaf(function: Callable[..., Any], module: Any, like: torch.Tensor) -> Norm | Activation | None:
    """What the forward of a module with no children does to such inputs. A norm comes without its parameters."""
    size, parameters = like.shape[-1], {name: each for name, each in module._parameters.items() if each is not None}
    if parameters.keys() - {"weight", "bias"} or any(each.shape != (size,) for each in parameters.values()):
        return None
    scales = torch.logspace(-4, 3, _SCALES, device="cpu").view(-1, *[1] * (like.ndim - 1))
    inputs = ((noise(_SCALES, *[2] * (like.ndim - 2), size) + 0.5) * scales).to(like.device)
    try:
        if not parameters:
            actual = _call(function, module, {}, inputs)
            for gelu, activation in ACTIVATIONS.items():
                if (
                    _agree(actual, activation(inputs))
                    and _call(function, module, {}, inputs.to(like.dtype)).dtype == like.dtype
                ):
                    return Activation(gelu)
        return _as_norm(function, module, inputs, like.dtype) if size <= _WIDEST_NORM else None
    except (RuntimeError, ValueError, TypeError, IndexError):  # it takes no such shapes
        return None


def rotation(call: Callable[..., Any], vectors: tuple[torch.Tensor, ...], cos: torch.Tensor) -> Rotation | None:
    """Whether `call` turns such vectors by its cosines and sines as the attention kernel does."""

    def results(*arguments: torch.Tensor) -> list[Any]:
        result = call(*(each.clone() for each in arguments))
        return [result] if len(vectors) == 1 else list(result)

    given = [noise(2, 3, 3, each.shape[3], seed=seed).to(cos.device) for seed, each in enumerate(vectors)]
    angles = [noise(2, 3, cos.shape[2], seed=seed).to(cos.device) for seed in (2, 3)]
    try:
        actual = results(*given, *angles)
        for axis in (1, 2):
            expected = [rotate(each, *(angle.unsqueeze(axis) for angle in angles)) for each in given]
            if len(actual) == len(expected) and all(map(_agree, actual, expected)):
                narrow = [
                    ours.to(theirs.dtype) for ours, theirs in zip(given + angles, (*vectors, cos, cos), strict=True)
                ]
                return Rotation(axis, tuple(each.dtype for each in results(*narrow)))
    except (RuntimeError, ValueError, TypeError, IndexError):
        pass
    return None
