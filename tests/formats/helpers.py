"""A packed model cannot be its own oracle, since stock would expand it. So stock runs a second copy."""

import torch

import hf_fastdecode as fd
from hf_fastdecode.model.formats import forwards, keeping, weights

from ..forward.helpers import DETAILS, assert_alike, assert_fast, logits_along_a_path, steps
from ..helpers import random_state
from ..models import prompts, run


def assert_as(stock, model, is_fast=True, **call):
    call = prompts() | steps(3) | DETAILS | call if "input_ids" not in call else steps(3) | DETAILS | call
    actual, state = run(fd.patch(model), **call), random_state()
    assert_alike(actual, run(stock, **call))
    assert torch.equal(random_state(), state)
    if is_fast:
        assert_fast(model)
    return actual


def assert_near(stock, model, tolerance, inputs=None):
    """Where rounding decides tokens, the logits are compared on the same ones."""
    ours, theirs = (logits_along_a_path(run, each, inputs or prompts(3), 3) for each in (fd.patch(model), stock))
    assert_fast(model)
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def our_weights(model, dtype):
    """Of each quantised linear layer, by its name."""
    with keeping.keeping_packed(model, may_repack=False):
        layers = {name: forwards.layer_of(each) for name, each in model.named_modules()}
        return {name: weights.dequantised(each, dtype) for name, each in layers.items() if each is not None}


def traces_of(model):
    """All that a call might leave on a model, but for the hook that expands it later."""
    tables = ((each, vars(each), each._parameters, each._buffers) for each in model.modules())
    return [[(name, id(value)) for table in own for name, value in table.items()] for _, *own in tables]
