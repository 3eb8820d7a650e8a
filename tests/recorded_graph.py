"""A CUDA graph's stand-in for the CPU. It freezes what a capture would: the ops, their scalars and their tensors."""

import contextlib
import importlib.util
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_fastdecode.model.attention.reference import Attention
from hf_fastdecode.model.recurrence.reference import States
from hf_fastdecode.ops.experts import reference as experts

BETWEEN_HOST_AND_DEVICE = {"_local_scalar_dense", "item", "nonzero", "lift_fresh", "equal", "is_nonzero"}


def tensors_in(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def at_their_addresses(value):
    """A later `.data =` or change of shape does not reach these."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, value)


def kernels():
    """Each call is one launch on a GPU, which reads the cache's addresses and lengths when it is replayed."""
    yield from [(Attention, "__call__"), (States, "load"), (States, "store"), (experts, "project")]
    yield from [(States, "convolve"), (States, "delta_rule"), (States, "scan")]
    if importlib.util.find_spec("triton"):
        from hf_fastdecode.kernels.launch import Launch

        yield Launch, "__call__"


class RecordedGraph(TorchDispatchMode):
    one_capture_at_a_time = threading.Lock()

    def __init__(self, work, device, beside):
        super().__init__()
        self.pieces = [[]]
        self.on_the_host = {}  # Python's numbers as tensors, and what is made of them alone
        with self.one_capture_at_a_time, contextlib.ExitStack() as stack:
            for owner, name in kernels():
                stack.enter_context(mock.patch.object(owner, name, self.as_one_node(getattr(owner, name))))
            with self:
                self.result = work(lambda: self.pieces.append([]))

    def record(self, function, args, kwargs):
        inputs = at_their_addresses((args, kwargs))
        result = function(*args, **kwargs)
        read = {each.untyped_storage().data_ptr() for each in tensors_in(inputs)}
        new = [None if each.untyped_storage().data_ptr() in read else each.detach() for each in tensors_in(result)]
        self.pieces[-1].append((function, inputs, new))
        return result

    def as_one_node(self, launch):
        def call(*args, **kwargs):
            if self not in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
                return launch(*args, **kwargs)
            with _disable_current_modes():
                return self.record(launch, args, kwargs)

        return call

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = tensors_in((args, kwargs))
        is_number = function is torch.ops.aten.lift_fresh.default and not args[0].ndim
        if is_number or (inputs and all(each.untyped_storage().data_ptr() in self.on_the_host for each in inputs)):
            result = function(*args, **kwargs or {})
            self.on_the_host |= {each.untyped_storage().data_ptr(): each for each in tensors_in(result)}
            return result
        if function.overloadpacket.__name__ in BETWEEN_HOST_AND_DEVICE:
            raise RuntimeError(f"{function} is not permitted in a capture")
        if torch.Tag.inplace_view in function.tags:  # which launches nothing
            return function(*args, **kwargs or {})
        return self.record(function, args, kwargs or {})

    def replay(self, piece=0):
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for function, (args, kwargs), outputs in self.pieces[piece]:
                for output, value in zip(outputs, tensors_in(function(*args, **kwargs)), strict=True):
                    if output is not None:
                        output.copy_(value)
