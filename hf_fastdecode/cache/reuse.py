"""One call's use of the prefix cache: which of its prompts hit, and which prompts and replies it leaves there.

A page's *key* is a SHA-256 hash of the call's salt and of all tokens up to the page's end. Keys are remembered for all
long prompts. Pages are kept, and the weights checked, only for a prompt whose first keys have been seen before.
"""

import collections
import contextlib
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .kv_cache import KVCache
from .pages import NO_PAGE, PAGE, PagePool
from .prefix_cache import Entry, Hit, LastCall, PrefixCache, Stamp, lock
from .prefixes import STRIDE, Arrival, Prefixes, Prompt, first_needed, is_long, usable

_REWRITTEN = 8  # tokens at a prompt's end that a chat template may write otherwise in the next turn
_SNAPSHOTS = 4  # that a row may take besides its own two slots


def _chain(key: bytes, ids: bytes) -> list[bytes]:
    """The key of each whole page of `ids`, which follow those behind `key`."""
    return [
        key := hashlib.sha256(key + ids[end - STRIDE : end]).digest() for end in range(STRIDE, len(ids) + 1, STRIDE)
    ]


class _Keys(NamedTuple):
    pages: list[bytes]
    whole: bytes


def _keys_of(prompt: Prompt, root: bytes) -> _Keys:
    pages = _chain(root, prompt.ids)
    return _Keys(pages, hashlib.sha256(pages[-1] + prompt.ids[len(pages) * STRIDE :]).digest())


class _Reply(NamedTuple):
    row: int  # of the call
    prompt: Prompt
    entry: "weakref.ref[Entry]"
    counts: list[int]  # of pages, at which a hit could end


def _ends(entry: Entry, pools: list[PagePool], pages: int) -> list[int]:
    """The numbers of pages at which a hit can end."""
    is_held = np.array([[each is not None for each in own[:pages]] for own in entry.pages], bool).reshape(-1, pages)
    return [each for each in usable(is_held, pools).tolist() if is_long(each * PAGE)]


class Reuse:
    def __init__(self, cache: PrefixCache, prompts: list[Prompt], salt: str | None) -> None:
        """`prompts` are those of all rows."""
        self._cache, self.keeps_replies = cache, False
        root = hashlib.sha256(b"" if salt is None else b"salt" + salt.encode(errors="surrogatepass")).digest()
        self._keys = {each: _keys_of(each, root) for each in dict.fromkeys(prompts) if is_long(len(each))}
        rows = (self._keys[each].whole if each in self._keys else hashlib.sha256(each.ids).digest() for each in prompts)
        self._call = LastCall(hashlib.sha256(b"".join(rows)).digest(), {}, {})
        self._has_short_prompts = not all(each in self._keys for each in prompts)
        self._earlier_results: dict[bytes, Hit] = {}  # of the same call, which has the same bits
        self._replies: list[_Reply] = []
        self._capacity: float | None = None
        self.stamp: Stamp | None = None  # if it keeps anything

        counts = collections.Counter(key for each in self._keys.values() for key in each.pages)
        self._seen: dict[Prompt, int] = {}  # pages
        with lock:
            for prompt, keys in self._keys.items():
                count = 0
                while count < len(keys.pages) and (counts[key := keys.pages[count]] > 1 or cache.has_seen(key)):
                    count += 1
                if is_long(count * PAGE):
                    self._seen[prompt] = count
            self._before, self._began = cache.last, next(cache.clock)

    @property
    def is_mostly_seen(self) -> bool:
        """Whether at least half of the call's prompt tokens have been seen before.

        An exact repeat of the last call answers with the route that call took, so that it gives the same bits.
        """
        if self._before.key == self._call.key:
            return self._before.is_paged
        return self.is_wanted and 2 * PAGE * sum(self._seen.values()) >= sum(map(len, self._keys))

    def remember(self, *, is_paged: bool = True) -> None:
        """Once the call is under way. Until then it may start again, and must not take itself for an earlier call."""
        with lock:  # A prompt's first keys are the last to be forgotten.
            self._cache.see(key for each in self._keys.values() for key in reversed(each.pages))
            self._cache.last = self._call._replace(stamp=self.stamp, is_paged=is_paged)

    @property
    def is_wanted(self) -> bool:
        return bool(self._seen)

    def _longest_hit(self, index: dict[bytes, Entry], prompt: Prompt) -> Hit | None:
        keys = self._keys[prompt]
        if (entry := index.get(keys.whole)) is not None:
            return Hit(weakref.ref(entry), len(prompt))
        for count in range((len(prompt) - 1) // PAGE, 0, -1):
            if (entry := index.get(keys.pages[count - 1])) is not None:
                return Hit(weakref.ref(entry), count * PAGE)
        return None

    def _hits(self, stamp: Stamp) -> dict[bytes, Hit]:
        """The rounding of a prefill depends on what it leaves out. So the last call made again either takes all of that
        call's results, or leaves out just what that call did."""
        index = self._cache.index_for(stamp)
        if self._before.key != self._call.key or self._before.stamp not in (None, stamp):
            found = {self._keys[each].whole: self._longest_hit(index, each) for each in self._seen}
            return {key: hit for key, hit in found.items() if hit is not None}
        results, hits = (
            {key: hit for key, hit in each.items() if (entry := hit.entry()) is not None and entry.stamp == stamp}
            for each in (self._before.results, self._before.hits)
        )
        self._earlier_results = results
        return results if len(results) == len(self._keys) and not self._has_short_prompts else hits

    def open(self, stamp: Stamp, slot_bytes: int, *, keeps_replies: bool) -> None:
        """Gives each prompt its hit, and marks those that are to be kept."""
        self.stamp, self.keeps_replies = stamp, keeps_replies
        with lock:
            self._call.hits.update(self._hits(stamp))
            room = self._cache.capacity() // (_SNAPSHOTS * slot_bytes) if slot_bytes else len(self._seen)
            for index, (prompt, seen) in enumerate(self._seen.items()):
                prompt.hit = hit = self._call.hits.get(self._keys[prompt].whole)
                if hit is not None and (entry := hit.entry()) is not None:
                    self._cache.touch(entry)
                if index < max(room, 1):
                    marks = {seen * PAGE, (len(prompt) - _REWRITTEN) // PAGE * PAGE, hit.tokens if hit else 0}
                    prompt.reuse, prompt.marks = self, tuple(filter(is_long, marks))

    def _add(self, nbytes: int, make: Callable[[], Entry]) -> Entry | None:
        """If there is room for so many new bytes, without evicting what this call has used."""
        cache = self._cache
        self._capacity = capacity = cache.capacity() if self._capacity is None else self._capacity
        if cache.reset_at > self._began or nbytes > capacity or not cache.shrink(capacity - nbytes, self._began):
            return None
        with contextlib.suppress(torch.OutOfMemoryError):
            cache.add(entry := make())
            if cache.shrink(capacity, self._began):  # What it shares may have been evicted for it.
                return entry
            cache.evict(entry)
        return None

    def _lengths(self, prompt: Prompt, kv: KVCache) -> Iterator[int]:
        """To try to keep: the whole prompt, what has been seen of it, and as much as fits."""
        yield len(prompt)
        yield (seen := self._seen[prompt] * PAGE)
        if kv.states is None and is_long(most := int(self._capacity or 0) // kv.page_bytes * PAGE) and most < seen:
            yield most

    def _keep(self, kv: KVCache, prefixes: Prefixes, arrival: Arrival, length: int, logits: Any) -> Entry | None:
        marks, wanted = [each for each in (*arrival.prompt.marks, length) if each <= length], []
        states = {mark: arrival.states[mark] for mark in marks if mark in arrival.states}
        if kv.states is not None and not states:
            return None
        for pool, pages in zip(kv.pools, arrival.pages[:, : -(-length // PAGE)], strict=True):
            is_read = np.zeros(len(pages), bool)
            for mark in marks:
                is_read[first_needed(mark, pool.window) : -(-mark // PAGE)] = True
            wanted.append(np.where(is_read, pages, NO_PAGE).tolist())
        copies = [[prefixes.copy_of(pool, page) for page in pages] for pool, pages in enumerate(wanted)]
        new = [
            (pool, column, page)
            for pool, pages in enumerate(wanted)
            for column, page in enumerate(pages)
            if page != NO_PAGE and copies[pool][column] is None
        ]

        def make() -> Entry:
            assert self.stamp is not None
            for pool, column, page in new:
                copies[pool][column] = prefixes.note_copy(pool, page, kv.pools[pool].page(page).clone())
            return Entry(self.stamp, copies, states, None if logits is None else logits.clone())

        nbytes = sum(kv.pools[pool].page_bytes for pool, _, _ in new) + (0 if logits is None else logits.nbytes)
        return self._add(nbytes + sum(each.nbytes for each in states.values() if not self._cache.holds(each)), make)

    def keep_prompt(self, kv: KVCache, prefixes: Prefixes, arrival: Arrival, logits: torch.Tensor) -> None:
        """After its prefill, and before a sliding window has freed any of its pages."""
        prompt, keys = arrival.prompt, self._keys[arrival.prompt]
        with lock:
            known = prompt.hit if arrival.logits is not None else self._earlier_results.get(keys.whole)
            if known is not None and (kept := known.entry()) is not None:
                self._cache.touch(kept)
                self._call.results[keys.whole] = known
                return
            for length in self._lengths(prompt, kv):
                is_whole = length == len(prompt)
                if (entry := self._keep(kv, prefixes, arrival, length, logits if is_whole else None)) is not None:
                    ends = _ends(entry, kv.pools, length // PAGE)
                    found = [keys.pages[each - 1] for each in ends if kv.states is None or each * PAGE in entry.states]
                    self._cache.publish(entry, found + [keys.whole] * is_whole)
                    if is_whole:
                        self._call.results[keys.whole] = Hit(weakref.ref(entry), length)
                    return

    def keep_reply(self, kv: KVCache, kv_row: int, row: int, prompt: Prompt, generated: int) -> None:
        """Of a row that is about to leave. Its tokens are still on the device, so it is published at the call's end."""
        result = self._call.results.get(self._keys[prompt].whole)
        first, end, base = len(prompt) // PAGE, (len(prompt) + generated) // PAGE, result and result.entry()
        states = {} if kv.states is None else kv.states.rows[kv_row].snapshots
        if base is None or end <= first or (kv.states is not None and not states):
            return
        pieces = [[kv.pieces(pool, kv_row, column) for column in range(first, end)] for pool in range(len(kv.pools))]

        def make() -> Entry:
            new = ([torch.cat(each, -2) if each else None for each in own] for own in pieces)
            return Entry(base.stamp, [old[:first] + own for old, own in zip(base.pages, new, strict=True)], states)

        nbytes = sum(each.nbytes for parts in itertools.chain(*pieces, [list(states.values())]) for each in parts)
        with lock:
            if (entry := self._add(nbytes, make)) is not None:
                ends = (each for each in _ends(entry, kv.pools, end) if kv.states is None or each * PAGE in states)
                self._replies.append(_Reply(row, prompt, weakref.ref(entry), [each for each in ends if each > first]))

    @property
    def has_replies(self) -> bool:
        return bool(self._replies)

    def publish_replies(self, replies: list[bytes]) -> None:
        """Takes each row's generated ids, as far as the model has computed them all right."""
        with lock:
            while self._replies:
                row, prompt, reference, counts = self._replies.pop()
                known = self._keys[prompt].pages
                keys = known + _chain(known[-1], prompt.ids[len(known) * STRIDE :] + replies[row])
                if (entry := reference()) is not None:
                    self._cache.publish(entry, [keys[count - 1] for count in counts if count <= len(keys)])

    def close(self, *, is_sound: bool) -> None:
        """Unless it `is_sound`, the weights may have changed while the call computed what it has kept."""
        with lock:
            for entry in filter(None, (each.entry() for each in self._replies)):
                self._cache.evict(entry)
            if not is_sound:
                self._cache.clear()
        self._replies = []
        for prompt in self._keys:
            prompt.reuse = None
