"""Tells what a module or a function computes, by comparing it with the kernels' references on random float32 inputs."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...ops.norms import Norm
from ..attention.reference import rotate
from ..copies import shallow_copy
from ..patched.variants import SCALES, agree, noise, spread_noise

ACTIVATIONS: dict[bool, Callable[[torch.Tensor], torch.Tensor]] = {  # by whether it is GELU
    False: torch._C._nn.silu,  # Users replace the ones in `torch.nn.functional`.
    True: lambda inputs: torch._C._nn.gelu(inputs, approximate="tanh"),
}
_WIDEST_NORM = 2**15


class Activation(NamedTuple):
    gelu: bool


class Normalisation(NamedTuple):
    norm: Norm  # without its parameters
    dtype: torch.dtype  # of the result, which a float32 weight may widen


class Rope(NamedTuple):
    head_axis: int
    dtypes: tuple[torch.dtype, ...]  # of the results
    repeats: int  # 2 where it takes each angle once, for both dims of its pair


def _call(function: Callable[..., Any], module: Any, parameters: dict[str, Any], inputs: torch.Tensor) -> Any:
    return function(shallow_copy(module, _parameters=module._parameters | parameters), inputs.clone())


def _as_norm(
    function: Callable[..., Any], module: Any, inputs: torch.Tensor, dtype: torch.dtype
) -> Normalisation | None:
    size, names = inputs.shape[-1], [name for name, each in module._parameters.items() if each is not None]
    parameters: dict[str, Any] = {name: noise(size, seed=seed).to(inputs.device) for seed, name in enumerate(names, 1)}
    actual = _call(function, module, parameters, inputs)
    epsilons = [each for each in vars(module).values() if type(each) is float and each > 0] + [1e-5, 1e-6]
    candidates = (
        Norm(epsilon, centred=centred, around_one=around_one, **parameters)
        for epsilon, centred, around_one in itertools.product(epsilons, (False, True), (False, True))
    )
    if (norm := next((each for each in candidates if agree(actual, each(inputs))), None)) is None:
        return None
    inputs = inputs[: SCALES - 2].to(dtype)
    narrow = {name: each.to(module._parameters[name].dtype) for name, each in parameters.items()}
    actual = _call(function, module, narrow, inputs)
    roundings = [norm._replace(rounds_first=each) for each in (False, True)]
    norm = min(roundings, key=lambda each: int((each(inputs) != actual.to(dtype)).sum()))
    return Normalisation(norm._replace(weight=None, bias=None), actual.dtype)


def leaf(function: Callable[..., Any], module: Any, like: torch.Tensor) -> Normalisation | Activation | None:
    """The norm or activation that a childless module computes on inputs such as `like`, if a kernel has it."""
    size, parameters = like.shape[-1], {name: each for name, each in module._parameters.items() if each is not None}
    if parameters.keys() - {"weight", "bias"} or any(each.shape != (size,) for each in parameters.values()):
        return None
    inputs = spread_noise(*[2] * (like.ndim - 2), size).to(like.device)
    try:
        if not parameters:
            actual = _call(function, module, {}, inputs)
            for gelu, activation in ACTIVATIONS.items():
                if (
                    agree(actual, activation(inputs))
                    and _call(function, module, {}, inputs.to(like.dtype)).dtype == like.dtype
                ):
                    return Activation(gelu)
        return _as_norm(function, module, inputs, like.dtype) if size <= _WIDEST_NORM else None
    except (RuntimeError, ValueError, TypeError, IndexError):  # it takes no such shapes
        return None


def gated_norm(function: Callable[..., Any], module: Any, like: torch.Tensor) -> Normalisation | None:
    """For a forward that multiplies the norm of its first argument by the SiLU of its second."""
    gates = (noise(SCALES, *[2] * (like.ndim - 2), like.shape[-1], seed=9) * 3).to(like.device)

    def ungated(module: Any, inputs: torch.Tensor) -> torch.Tensor:
        own = gates[: len(inputs)]
        result = function(module, inputs, own.to(inputs.dtype))
        return (result / ACTIVATIONS[False](own)).to(result.dtype)

    found = leaf(ungated, module, like)
    return found if isinstance(found, Normalisation) else None


def rotation(call: Callable[..., Any], vectors: tuple[torch.Tensor, ...], cos: torch.Tensor) -> Rope | None:
    """How `call` applies RoPE to such vectors, or None if the attention kernel cannot do the same."""

    def results(*arguments: torch.Tensor) -> list[Any]:
        result = call(*(each.clone() for each in arguments))
        return [result] if len(vectors) == 1 else list(result)

    given = [noise(2, 3, 3, each.shape[3], seed=seed).to(cos.device) for seed, each in enumerate(vectors)]
    angles = [noise(2, 3, cos.shape[2], seed=seed).to(cos.device) for seed in (2, 3)]
    try:
        actual = results(*given, *angles)
        for axis, repeats in itertools.product((1, 2), (1, 2) if 2 * cos.shape[2] <= given[0].shape[3] else (1,)):
            expected = [
                rotate(each, *(angle.repeat(1, 1, repeats).unsqueeze(axis) for angle in angles)) for each in given
            ]
            if len(actual) == len(expected) and all(map(agree, actual, expected)):
                narrow = [
                    ours.to(theirs.dtype) for ours, theirs in zip(given + angles, (*vectors, cos, cos), strict=True)
                ]
                return Rope(axis, tuple(each.dtype for each in results(*narrow)), repeats)
    except (RuntimeError, ValueError, TypeError, IndexError):
        pass
    return None
