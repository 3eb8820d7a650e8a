"""A kernel's variant as plain data that can be sent to another process, and the binary that it compiles to.

Binaries have files of their own in Triton's cache. To find one of Triton's entries, a process must first hash Triton's
library and parse every kernel, which takes longer than a whole first call.
"""

import collections
import functools
import hashlib
import importlib
import json
import os
import pkgutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

_KERNELS = __name__.rsplit(".", 2)[0]
_PLACES = ("TRITON_CACHE_DIR", "TRITON_HOME")  # which change no binary


class Runtime(NamedTuple):
    """An argument that is passed at launch."""

    type: str  # in Triton's words
    multiple_of: int = 0


class Constant(NamedTuple):
    value: Any


class Struct(NamedTuple):
    names: tuple[str, ...] | None  # None for a plain tuple
    fields: tuple["Argument", ...]


Argument = Runtime | Constant | Struct


class Variant(NamedTuple):
    module: str
    name: str
    source: str  # a digest of the kernel's file
    arguments: tuple[Argument, ...]
    options: dict[str, Any]  # of Triton's compiler
    capability: int
    environment: dict[str, str]  # Triton's variables

    @property
    def file_name(self) -> str:
        settings = sorted(each for each in self.environment.items() if each[0] not in _PLACES)
        return f"{self.name}-{hashlib.sha256(repr((self[:-1], settings)).encode()).hexdigest()[:32]}"


class Binary(NamedTuple):
    name: str
    threads: int
    shared: int  # bytes of dynamic shared memory
    cubin: bytes


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith("TRITON_")}


@functools.cache
def digest_of(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@functools.cache
def _release() -> str:
    """Of Triton and of all the kernels' source."""
    library = Path(importlib.import_module("triton._C.libtriton").__file__ or "")
    sources = map(digest_of, sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(repr((triton.__version__, library.stat().st_size, *sources)).encode()).hexdigest()


def fetch(variant: Variant) -> Binary | None:
    """None unless it is on disk, whole."""
    try:
        path = get_cache_manager(_release()).get_file(variant.file_name)
        header, _, cubin = zlib.decompress(Path(path).read_bytes() if path else b"").partition(b"\n")
    except (OSError, zlib.error):
        return None
    return Binary._make([*json.loads(header), cubin])


@functools.cache
def settle_cache_keys() -> None:
    """Triton's key for a kernel depends on which of its helpers have been given keys before, so a program that samples
    and then searches would not find the entries of a program that only searches."""
    for folder in ("beams", "model", "sampling"):
        package = importlib.import_module(f"{_KERNELS}.{folder}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for member in vars(importlib.import_module(module.name)).values():
                if isinstance(member, triton.JITFunction):
                    _ = member.cache_key


def run_triton(variant: Variant) -> Any:
    """Returns Triton's compiled kernel. It needs no GPU."""
    settle_cache_keys()
    kernel, constants, hints = getattr(importlib.import_module(variant.module), variant.name), {}, {}

    def declare(argument: Argument, path: tuple[int, ...]) -> Any:
        if isinstance(argument, Struct):
            fields = [declare(field, (*path, index)) for index, field in enumerate(argument.fields)]
            return collections.namedtuple("Struct", argument.names)(*fields) if argument.names else tuple(fields)
        if isinstance(argument, Constant):
            constants[path] = argument.value
            return "constexpr"
        if argument.multiple_of:
            hints[path] = [["tt.divisibility", argument.multiple_of]]
        return argument.type

    named = enumerate(zip(kernel.arg_names, variant.arguments, strict=True))
    source = ASTSource(kernel, {name: declare(each, (index,)) for index, (name, each) in named}, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", variant.capability, 32), options=variant.options)


def build(variant: Variant) -> Binary:
    """Compiles it in this process, and writes it to disk. Triton's cache replaces a file in one step."""
    compiled = run_triton(variant)
    facts = compiled.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise RuntimeError("Triton has instrumented the kernel, which then needs scratch memory")
    binary = Binary(facts.name, 32 * facts.num_warps, facts.shared, compiled.asm["cubin"])
    contents = zlib.compress(json.dumps(binary[:-1]).encode() + b"\n" + binary.cubin, 1)
    get_cache_manager(_release()).put(contents, variant.file_name)
    return binary
