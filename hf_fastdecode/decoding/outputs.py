from ..generation.outputs import (
    BeamDecoderOnlyOutputWithLogprobs,
    BeamEncoderDecoderOutputWithLogprobs,
    DecoderOnlyOutputWithLogprobs,
    EncoderDecoderOutputWithLogprobs,
)

__all__ = [
    "BeamDecoderOnlyOutputWithLogprobs",
    "BeamEncoderDecoderOutputWithLogprobs",
    "DecoderOnlyOutputWithLogprobs",
    "EncoderDecoderOutputWithLogprobs",
]
