"""The prefix cache: copies of KV pages that outlive their call. `reuse.py` decides what goes in and what is used.

It holds no page of an engine. Pages are copied in and out, which takes a few thousandths of the time of computing them.
So evicting an entry frees its memory at once, and cannot harm a running call.
"""

import collections
import itertools
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..ops.devices import free_memory, total_memory

_MOST_SEEN = 2**16  # hashes of pages


class Stamp(NamedTuple):
    """All that keys and values depend on besides the tokens."""

    state: Hashable  # stands for the model's guards
    checksum: bytes  # of the values of its weights
    layout: Hashable


@dataclass(eq=False)
class Entry:
    """One sequence, with the very bits that its call had. Entries share the tensors of their common prefix."""

    stamp: Stamp
    pages: list[list[torch.Tensor | None]]  # (pool, page). A sliding window's pool lacks those that no hit would read.
    states: dict[int, torch.Tensor]  # the slots of recurrent layers, by position
    logits: torch.Tensor | None = None  # after the last token, if it is a whole prompt
    keys: list[bytes] = field(default_factory=list)  # under which it was published
    last_used: int = 0

    def tensors(self) -> Iterator[torch.Tensor]:
        return (each for each in itertools.chain(*self.pages, self.states.values(), [self.logits]) if each is not None)


class Hit(NamedTuple):
    """So many first tokens of a prompt are in an entry, unless that has been evicted since."""

    entry: "weakref.ref[Entry]"
    tokens: int


class LastCall(NamedTuple):
    """What it takes to give the last call with a long prompt the same bits again. Prompts go by their keys."""

    key: bytes
    hits: dict[bytes, Hit]  # that it began from
    results: dict[bytes, Hit]  # its whole prompts, as far as they were kept
    stamp: Stamp | None = None  # if it looked for hits
    is_paged: bool = True


_caches: "weakref.WeakSet[PrefixCache]" = weakref.WeakSet()
lock = threading.RLock()  # for all of them, since each call may evict from any


class PrefixCache:
    """Of one model. Entries are evicted whole, the least recently used first. Its methods need the `lock`."""

    def __init__(self) -> None:
        self.limit: int | None = None  # in bytes. None for the default.
        self.device, self.nbytes, self.last = torch.device("cpu"), 0, LastCall(b"", {}, {})
        self.clock = itertools.count()
        # When the cache was last emptied or resized, on the `clock`. Calls that began before that add no entries.
        self.reset_at = -1
        self._spare = 0.0  # bytes that running calls can take before the free memory need be asked for again
        self._entries = collections.OrderedDict[Entry, None]()
        self._index: dict[Stamp, dict[bytes, Entry]] = {}
        self._holders = collections.Counter[int]()  # how many entries have a tensor, by its `id`
        self._seen = collections.OrderedDict[bytes, None]()

    def configure(self, limit: int | None, device: torch.device) -> None:
        """It takes the lock itself."""
        with lock:
            if (limit, device) != (self.limit, self.device):
                self.limit, moved, self.device = limit, device != self.device, device
                self.reset_at = next(self.clock)
                self.shrink(-1 if moved or not self.nbytes else self.capacity())
            self._spare = 0.0
            _caches.add(self)

    def capacity(self, taken: float = 0) -> float:
        """Once so many more bytes have been `taken` by others."""
        available = free_memory(self.device) + self.nbytes - taken
        self._spare = (available - 4 * self.nbytes) / 2
        if self.limit is None:
            return min(total_memory(self.device) / 10, available / 4)
        return min(self.limit, available / 2)

    def make_way(self, nbytes: float) -> None:
        self._spare -= nbytes
        if self._spare < 0:
            self.shrink(self.capacity(nbytes))

    def has_seen(self, key: bytes) -> bool:
        return key in self._seen

    def see(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)

    def index_for(self, stamp: Stamp) -> dict[bytes, Entry]:
        """Evicts all that the same weights gave while they had other values."""
        if stale := {each for each in self._index if each.state is stamp.state and each.checksum != stamp.checksum}:
            for entry in [each for each in self._entries if each.stamp in stale]:
                self.evict(entry)
        return self._index.get(stamp, {})

    def holds(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._holders

    def add(self, entry: Entry) -> None:
        """No call can find it until it is `publish`ed."""
        self._entries[entry] = None
        self.touch(entry)
        for each in entry.tensors():
            if not self.holds(each):
                self.nbytes, self._spare = self.nbytes + each.nbytes, self._spare - 2 * each.nbytes
            self._holders[id(each)] += 1

    def publish(self, entry: Entry, keys: list[bytes]) -> None:
        if keys and entry in self._entries:
            entry.keys = keys
            self._index.setdefault(entry.stamp, {}).update(dict.fromkeys(keys, entry))
        else:
            self.evict(entry)

    def touch(self, entry: Entry) -> None:
        if entry in self._entries:
            entry.last_used = next(self.clock)
            self._entries.move_to_end(entry)

    def evict(self, entry: Entry) -> None:
        if entry not in self._entries:
            return
        del self._entries[entry]
        index = self._index.get(entry.stamp, {})
        for key in entry.keys:
            if index.get(key) is entry:
                del index[key]
        if not index:
            self._index.pop(entry.stamp, None)
        for each in entry.tensors():
            self._holders[id(each)] -= 1
            if not self._holders[id(each)]:
                del self._holders[id(each)]
                self.nbytes -= each.nbytes

    def shrink(self, nbytes: float, since: float = float("inf")) -> bool:
        """Returns whether it got there. Entries that have been used `since` this time of the `clock` stay."""
        while self.nbytes > nbytes and self._entries and (oldest := next(iter(self._entries))).last_used < since:
            self.evict(oldest)
        return self.nbytes <= nbytes

    def clear(self) -> None:
        """It takes the lock itself."""
        with lock:
            self.reset_at = next(self.clock)
            self.shrink(-1)


def _holding(device: torch.device) -> list[PrefixCache]:
    with lock:
        return [each for each in _caches if each.nbytes and each.device == device]


def held_bytes(device: torch.device) -> int:
    """By the caches of all models."""
    return sum(each.nbytes for each in _holding(device))


def make_way(device: torch.device, nbytes: float) -> None:
    """For a running call that is about to allocate so much."""
    with lock:
        for each in _holding(device):
            each.make_way(nbytes)


def give_way(device: torch.device) -> bool:
    """For a running call that has run out of memory. Returns whether any was freed."""
    for each in (caches := _holding(device)):
        each.clear()
    return bool(caches)
