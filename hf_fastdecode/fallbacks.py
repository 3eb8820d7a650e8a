"""Why a fast path was not taken."""

import enum
from collections.abc import Iterable
from typing import NamedTuple


class Code(enum.Enum):
    """The kinds of cause. Code branches on these, and never on a fallback's text."""

    DEVICE = enum.auto()  # the kernels cannot run where the tensors are
    RELEASE = enum.auto()  # of transformers, which is too old or unknown
    OWN_LOOP = enum.auto()  # the model or the call has a decoding loop of its own
    USER_CODE = enum.auto()  # a hook, a mode, or a replaced function that a replay would skip
    UNTRUSTED = enum.auto()  # model code from no known library, which `trust_code` admits
    CALLBACK = enum.auto()  # a processor, stopping criterion or streamer that must see something
    TRAINING = enum.auto()
    WEIGHTS = enum.auto()  # their type, format or place
    CACHE = enum.auto()
    OWN_CACHE = enum.auto()  # the model keeps it in a way that pages cannot replace
    INPUTS = enum.auto()
    OUTPUTS = enum.auto()  # what the call returns
    STEP = enum.auto()  # the analysis of the model's step has failed
    LENGTH = enum.auto()  # the model computes otherwise from some length on
    KERNEL = enum.auto()  # one could not be compiled or loaded
    # These may not hold for the next call, so they are not remembered with the model.
    MEMORY = enum.auto()
    CAPTURE = enum.auto()
    MODEL_CHANGED = enum.auto()
    NOT_FINITE = enum.auto()


_TRANSIENT = frozenset({Code.MEMORY, Code.CAPTURE, Code.MODEL_CHANGED, Code.NOT_FINITE})


class Fallback(NamedTuple):
    code: Code
    text: str  # completes "because ..."
    remedy: str | None = None

    def __str__(self) -> str:
        return self.text if self.remedy is None else f"{self.text} ({self.remedy})"


def because(fallbacks: Iterable[Fallback]) -> str:
    return "; and because ".join(map(str, fallbacks))


class Unsupported(Exception):
    """A fast path cannot be taken. Each argument is a `Fallback`."""

    args: tuple[Fallback, ...]

    def __str__(self) -> str:
        return because(self.args)

    @property
    def is_transient(self) -> bool:
        return any(each.code in _TRANSIENT for each in self.args)


class UnsupportedStep(Unsupported):
    """The model's step does something that a replay or a kernel cannot."""

    def __init__(self, text: str, remedy: str | None = None) -> None:
        super().__init__(Fallback(Code.STEP, text, remedy))
