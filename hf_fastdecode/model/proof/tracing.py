"""Traces the ops of one step, and raises before the first that a replay could not repeat.

Each tensor gets a digest, which is a hash of all the ops, scalars and shapes that it came from, and the names of the
inputs that it depends on. Two steps compute the same if their results have the same digest. Work that reaches no result
is ignored.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ...fallbacks import UnsupportedStep
from ..reasons import caller

WEIGHTS = "weights"
_aten = torch.ops.aten
_READING = (_aten._local_scalar_dense, _aten.equal, _aten.allclose, _aten.is_nonzero)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


class Node(NamedTuple):
    digest: int
    sources: frozenset[str]  # none for a constant


class _Facts(NamedTuple):
    is_composite: bool
    is_random: bool
    reads: bool  # values, on the host
    written: tuple[tuple[int, str], ...]  # the places and names of arguments


@functools.cache
def facts_of(op: Any) -> _Facts:
    sized_by_values = torch.Tag.dynamic_output_shape in op.tags and op.overloadpacket not in _INDEXING
    arguments = enumerate(op._schema.arguments)
    return _Facts(
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), torch._C.DispatchKey.CompositeImplicitAutograd),
        torch.Tag.nondeterministic_seeded in op.tags,
        sized_by_values or op.overloadpacket in _READING,
        tuple((place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write),
    )


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _tensors(each)


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return list(_tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in facts_of(op).written]))


def _selects_by_mask(op: Any, args: Any) -> bool:
    """Whether the op indexes by a boolean mask, which is counted on the host unless one number is filled in."""
    if op.overloadpacket not in _INDEXING:
        return False
    indices = list(_tensors(args[1]))
    fills = op.overloadpacket is not _aten.index and len(indices) == 1 and args[2].ndim == 0
    return not fills and any(each.dtype == torch.bool for each in indices)


def _look_ups(op: Any, args: Any) -> Iterable[tuple[torch.Tensor | None, int]]:
    """Each tensor of indices, with the size that they must stay under."""
    if op.overloadpacket is _aten.embedding:
        return [(args[1], len(args[0]))]
    if op.overloadpacket in (_aten.index_select, _aten.gather):
        return [(args[2], args[0].shape[args[1]])]
    return zip(args[1], args[0].shape, strict=False) if op.overloadpacket is _aten.index else ()


class _Functions(TorchFunctionMode):
    """Sees the tensor methods that bypass PyTorch's dispatcher, such as `tolist`."""

    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self._trace.read_on_host(self._trace.node_of(args[0]))
        elif function is torch.Tensor.data_ptr:  # for a kernel of another library, whose results look like constants
            self._trace.escaped.append(self._trace.node_of(args[0]))
        return function(*args, **kwargs or {})


class Trace(TorchDispatchMode):
    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self._nodes = {memory_of(each): Node(index, frozenset({WEIGHTS})) for index, each in enumerate(weights)}
        self._given = set(self._nodes)
        # Weak references keep a storage's id from being reused, and still let its memory be freed.
        self._known: list[StorageWeakRef] = []
        self.escaped: list[Node] = []
        self.room: dict[str, int] = {}  # by input: the smallest increase that would index past the end of a table

    def take(self, name: str, value: Any) -> None:
        """Notes an input."""
        for tensor in _tensors(value):
            self._nodes[memory_of(tensor)] = Node(hash(name), frozenset({name}))
            self._given.add(memory_of(tensor))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _Functions(self), self:
            yield

    def _describe(self, value: Any, sources: set[str]) -> Any:
        if isinstance(value, torch.Tensor):
            if (node := self._nodes.get(memory_of(value))) is None:
                raise UnsupportedStep(f"{caller()} reads a tensor that is neither a weight nor an input")
            sources.update(node.sources)
            return node.digest, value.dtype, value.shape, value.stride(), value.storage_offset()
        if isinstance(value, tuple | list):
            return tuple([self._describe(each, sources) for each in value])
        return repr(value) if isinstance(value, int | float) else value  # -1 and -2 have one hash

    def node_of(self, *values: Any) -> Node:
        """The node of a result that is computed from these values."""
        sources: set[str] = set()
        with torch._C.DisableTorchFunction():
            return Node(hash(self._describe(values, sources)), frozenset(sources))

    def note(self, results: Iterable[torch.Tensor], node: Node) -> None:
        for index, tensor in enumerate(results):
            self._nodes[memory_of(tensor)] = node._replace(digest=hash((node.digest, index)))
            self._known.append(StorageWeakRef(tensor.untyped_storage()))

    def read_on_host(self, node: Node) -> None:
        if node.sources:
            what = "the length" if node.sources <= {"length", "positions"} else "a tensor's values"
            raise UnsupportedStep(f"{caller()} reads {what} on the host")

    def _note_room(self, indices: torch.Tensor, size: int) -> None:
        sources = self.node_of(indices).sources
        for name in sources & {"length", "positions"} if WEIGHTS not in sources else ():
            with _disable_current_modes():
                room = size - int(indices.max())
            if room <= 0:  # which on a GPU would end the process
                raise UnsupportedStep(f"{caller()} has a table that is too short to be traced")
            self.room[name] = min(room, self.room.get(name, room))

    def _lift(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor has been made from Python's values."""
        if tensor.ndim or tensor.device.type != "cpu":
            raise UnsupportedStep(f"{caller()} copies values from the host")
        self.note([tensor], self.node_of(tensor.item()))
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts = kwargs or {}, facts_of(op)
        if any(hasattr(each, "__tensor_flatten__") for each in types):  # its ops on the tensors inside come back here
            return NotImplemented
        if op is _aten.lift_fresh.default:
            return self._lift(args[0])
        if facts.is_composite:  # as in inference mode
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if facts.is_random:
            raise UnsupportedStep(f"{caller()} draws random numbers")
        node = self.node_of(op, args, tuple(kwargs.items()))
        if facts.reads or _selects_by_mask(op, args):
            self.read_on_host(node)
        written = written_by(op, args, kwargs)
        if any(memory_of(each) in self._given for each in written):
            raise UnsupportedStep(f"{caller()} writes into a weight, a buffer or an input")
        for indices, size in _look_ups(op, args):
            if indices is not None and indices.numel():
                self._note_room(indices, size)
        result = op(*args, **kwargs)
        self.note([*written, *(each for each in _tensors(result) if memory_of(each) not in self._nodes)], node)
        return result
