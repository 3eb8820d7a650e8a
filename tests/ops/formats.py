"""Layers of random codes in every format. `tests/formats` shows that the libraries store their weights so."""

import torch

from hf_fastdecode.ops.linear import (
    ALL,
    E2M1,
    FP8,
    INDEX,
    LOWEST_FIRST,
    SIGNED,
    UNSIGNED,
    Format,
    Layer,
    Nested,
    Quantisation,
)

from ..helpers import DEVICE

_W4, _W8 = Format(UNSIGNED, 1, 128, LOWEST_FIRST[4]), Format(UNSIGNED, 1, ALL, LOWEST_FIRST[8])
_CODEBOOK = tuple((each - 7.3) ** 3 / 64 for each in range(16))
FORMATS = {  # and what else a layer has
    "w4a16": (_W4, ()),
    "asymmetric w4a16": (_W4._replace(width=64), ("zeros",)),
    "reordered w4a16": (_W4, ("zeros", "groups")),
    "w8a16": (_W8, ("zeros",)),
    "gptq": (_W4, ("transposed",)),
    "reordered gptq": (_W4._replace(width=32), ("transposed", "zeros", "groups")),
    "awq": (_W4._replace(order=(0, 4, 1, 5, 2, 6, 3, 7), across=True), ("transposed", "zeros")),
    "nf4": (Format(INDEX, 1, 64, (1, 0, 3, 2, 5, 4, 7, 6), codebook=_CODEBOOK), ("nested",)),
    "mxfp4": (Format(INDEX, 1, 32, LOWEST_FIRST[4], codebook=E2M1), ("exponents",)),
    "int8": (Format(SIGNED), ()),
    "fp8": (Format(FP8, fp8_inputs=True), ()),
    "fp8 weights, by tensor": (Format(FP8, ALL), ()),
    "fp8 by block": (Format(FP8, 128, 128, fp8_inputs=True), ()),
}


def random_layer(name, size, depth, dtype=torch.bfloat16, experts=(), seed=0, device=DEVICE):
    (format, has), generator = FORMATS[name], torch.Generator().manual_seed(seed)
    packed, groups = len(format.order), -(-depth // format.width)

    def stored(tensor):
        return (tensor.mT.contiguous().mT if "transposed" in has else tensor).to(device)

    def integers(*shape, low=-(2**31), high=2**31, dtype=torch.int32):
        return torch.randint(low, high, (*experts, *shape), generator=generator).to(dtype)

    if packed == 1:
        weight = integers(size, depth, low=-128, high=128, dtype=torch.int8) & ~8  # which is never FP8's NaN
    else:
        weight = integers(size // packed, depth) if format.across else integers(size, depth // packed)
    scales = (integers(-(-size // format.height), groups, low=64, high=256) / 2 ** (9 + 32 // packed % 24)).to(dtype)
    nested, blocks = None, -(-size * depth // format.width)
    if "exponents" in has:
        scales = integers(size, groups, low=122, high=126, dtype=torch.uint8)
    if "nested" in has:
        scales = integers(blocks, low=0, high=256, dtype=torch.uint8)
        nested = Nested(
            *(torch.rand(each, generator=generator).to(device) / 4 for each in (256, -(-blocks // 256), ()))
        )
    zeros = stored(integers(size // packed, groups)) if "zeros" in has else None
    order = (torch.randperm(depth, generator=generator) // format.width).int().to(device) if "groups" in has else None
    return Layer(stored(weight), None, Quantisation(format, stored(scales), zeros, order, nested))
