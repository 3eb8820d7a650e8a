"""Makes Triton's interpreter several times faster, and makes it round bfloat16 as a GPU does.

For each operation of a kernel, Triton checks and promotes the types, and then asks its builder for a few steps on NumPy
arrays. The checks take most of the time. Triton's compiler runs the same checks, so they can depend only on types and
constants. Here they run once for each combination of those, and later calls repeat only the builder's steps.
"""

import copy
import dataclasses
import enum
import functools
import types

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

BUILDER = interpreter.interpreter_builder
SEMANTIC = TritonSemantic(BUILDER)
READ_THE_GRID = {"program_id", "num_programs"}


class Untraceable(Exception):
    """An argument or a result is neither a tensor nor a constant."""


def key_of(constant):
    """Tells 1 from 1.0 and True, and 0.0 from -0.0."""
    kind = type(constant)
    if kind is int or constant is None:
        return constant
    if kind is tl.constexpr:
        return kind, key_of(constant.value)
    if kind in (tuple, list, tl.tuple):
        return kind, *map(key_of, constant)
    if isinstance(constant, (bool, float, str, slice, tl.dtype, enum.Enum, tl.PropagateNan)):
        return kind, repr(constant)
    raise Untraceable


class Trace:
    """Stands in for the builder during one operation, and notes the steps that depend on the operation's tensors."""

    recording = None  # the semantic of the trace that is being made, for operations that call others

    def __init__(self, operation, args, kwargs):
        self.inputs, self.steps, self.results = [], [], []
        args, kwargs = [*map(self._own, args)], {name: self._own(arg) for name, arg in kwargs.items()}
        self.names = {id(handle): f"input_{index}" for index, handle in enumerate(self.inputs)}
        self.constants = {"new": object.__new__, "tensor": tl.tensor}
        Trace.recording = TritonSemantic(self)
        try:
            self.result = operation(*args, **kwargs, _semantic=Trace.recording)
        finally:
            Trace.recording = None

    def _own(self, arg):
        """A tensor that is passed twice must count as two inputs."""
        if type(arg) is tl.tensor:
            arg = tl.tensor(copy.copy(arg.handle), arg.type)
            self.inputs.append(arg.handle)
        return arg

    def _name(self, value):
        if id(value) in self.names:
            return self.names[id(value)]
        assert not isinstance(value, TensorHandle) or any(value is each for each in self.results)
        self.constants[name := f"constant_{len(self.constants)}"] = value
        return name

    def __getattr__(self, name):
        member = getattr(BUILDER, name)
        return functools.partial(self._step, member) if callable(member) else member

    def _step(self, method, *args):
        self.results.append(result := method(*args))
        if any(id(arg) in self.names for arg in args):
            variable = f"step_{len(self.steps)}"
            self.steps.append(f"{variable} = {self._name(method)}({', '.join(map(self._name, args))})")
            if result is not None:
                self.names[id(result)] = variable
        return result

    def as_function(self):
        """Takes the handles of the tensors. None if the operation does not return one tensor."""
        if type(self.result) is not tl.tensor:
            return None
        lines = [
            f"def replay({', '.join(map(self._name, self.inputs))}):",
            *self.steps,
            "result = new(tensor)",
            f"result.__dict__ = {self._name(vars(self.result) | {'handle': None})}.copy()",
            f"result.handle = {self._name(self.result.handle)}",
            "return result",
        ]
        exec("\n    ".join(lines), self.constants)
        return self.constants["replay"]


def traced(operation):
    replays, tensor = {}, tl.tensor

    def plain(*args, _semantic=None, **kwargs):
        return operation(*args, **kwargs, _semantic=Trace.recording or SEMANTIC)

    def call(*args, _semantic=None, **kwargs):
        if Trace.recording:
            return plain(*args, **kwargs)
        key, handles = [*kwargs], []
        try:
            for arg in (*args, *kwargs.values()) if kwargs else args:
                if type(arg) is tensor:
                    key.append(arg.type.name)
                    handles.append(arg.handle)
                else:
                    key.append(key_of(arg))
        except Untraceable:
            return plain(*args, **kwargs)
        key = tuple(key)
        if replay := replays.get(key):
            return replay(*handles)
        if key in replays:
            return plain(*args, **kwargs)
        trace = Trace(operation, args, kwargs)
        replays[key] = trace.as_function()
        return trace.result

    return plain if operation.__name__ in READ_THE_GRID else call


def once_for_each_type(function):
    """Triton's block types have no hash, and their names say all that there is to them."""
    results = {}

    def remembered(kind):
        if kind.name not in results:
            results[kind.name] = function(kind)
        return results[kind.name]

    return remembered


def widened(handle):
    if handle.dtype.scalar is not tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded(handle):
    """To the nearest, and ties to even. PyTorch's cast would be seen by the modes that record a step."""
    bits = handle.data.view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(np.where(np.isnan(handle.data), 0x7FFF, nearest).astype(np.uint16), tl.bfloat16)


def add_bfloat16():
    """Casts and `tl.dot`. The interpreter truncates in a cast, and multiplies the bits as if they were integers."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast_impl(self, source, kind):
        source = widened(source)
        return rounded(cast(self, source, tl.float32)) if kind.scalar is tl.bfloat16 else cast(self, source, kind)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


def add_fp8():
    """The interpreter loses the carry where a number rounds up to the next power of two."""
    convert, codes = InterpreterBuilder.create_fp_to_fp, np.arange(127)
    values = np.where(codes < 8, codes * 2.0**-9, (8 + codes % 8) * 2.0 ** (codes // 8 - 10))

    def create_fp_to_fp(self, source, kind, rounding):
        if kind.scalar != tl.float8e4nv:
            return convert(self, source, kind, rounding)
        above, below = (np.searchsorted((values[1:] + values[:-1]) / 2, abs(source.data), x) for x in ("right", "left"))
        nearest = np.where(above % 2, below, above) + 128 * np.signbit(source.data)
        return TensorHandle(nearest.astype(np.uint8), tl.float8e4nv)

    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp


def patch_the_language_once():
    """The interpreter patches `triton.language` again for each launch and for each helper that a kernel calls."""
    interpreter._patch_attr = lambda owner, name, operation, *_: setattr(owner, name, traced(operation))
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    # The checks ask whether an optional tensor is given by its truth, which in the compiler ignores its value.
    is_nonzero = tl.tensor.__bool__
    tl.tensor.__bool__ = lambda self: Trace.recording is not None or is_nonzero(self)


def install():
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=False)  # it drops these checks' results
    interpreter._get_np_dtype = once_for_each_type(interpreter._get_np_dtype)
    add_bfloat16()
    add_fp8()
    patch_the_language_once()
