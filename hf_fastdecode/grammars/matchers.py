"""Which tokens each row of one call may take next. That is a pure function of the row's ids.

A row's matcher stays where it was last asked. It is rolled back to where the new ids part from the old, so beams,
drafts and preempted rows need no bookkeeping of their own.
"""

import functools
import itertools
import os
import warnings
from typing import Any, NamedTuple

import numpy as np

from ..ops.checks import check_length
from .compiling import DEAD_END, Grammar, compile_all, llguidance
from .constraints import Constraints
from .masks import NO_TOKEN

_ID_BYTES = 8
_FEWEST_IN_PARALLEL = 4  # masks. Most take a few microseconds, which is less than waking a thread.


class Setting(NamedTuple):
    """What a grammar needs to know of its call."""

    rows: int
    rows_per_prompt: int
    start: int  # the column of the first constrained token
    end_ids: tuple[int, ...] = ()  # with none, a row repeats the tokenizer's
    forced_end: int | np.ndarray = -1  # the column at which the call forces an end id, for all rows or for each
    searches: bool = False
    begins_a_text: bool = False


@functools.cache
def _executor(process: int) -> Any:
    """A forked process has none of its parent's threads."""
    return llguidance.LLExecutor()


class _Row:
    def __init__(self, grammar: Grammar, vocab: int, end_ids: tuple[int, ...]) -> None:
        self.grammar, self._vocab, self._end_ids = grammar, vocab, end_ids
        self.restart()

    def restart(self) -> None:
        self.matcher, self._taken = self.grammar.new_matcher(), b""

    def _is_text(self, token: int) -> bool:
        return 0 <= token < self._vocab and token not in self._end_ids

    def follow(self, tokens: np.ndarray) -> int:
        """Takes as many of them as the grammar allows, up to an end id, and returns their number."""
        data, count = tokens.tobytes(), len(self._taken) // _ID_BYTES
        if not data.startswith(self._taken):
            old = np.frombuffer(self._taken, np.int64)[: len(tokens)]
            same = int(np.append(old != tokens[: len(old)], True).argmax())
            if not self.matcher.rollback(count - same):  # as in a rule with `stop` or `max_tokens`
                self.restart()
                same = 0
            count = same
        if new := list(itertools.takewhile(self._is_text, tokens[count:].tolist())):
            count += self.matcher.try_consume_tokens(new)
        self._taken = data[: count * _ID_BYTES]
        return count

    def is_complete(self, following: int) -> bool:
        """A grammar may itself name the end id that is `following`."""
        if self.matcher.is_accepting():
            return True
        copy = self.matcher.deep_copy()
        return following in self._end_ids and copy.consume_token(following) and copy.is_accepting()


class Matchers:
    def __init__(self, constraints: Constraints, tokenizer: Any, setting: Setting) -> None:
        tables, grammars = compile_all(constraints, tokenizer, begins_a_text=setting.begins_a_text)
        if constraints.is_listed:
            check_length(constraints.keyword, grammars, setting.rows // setting.rows_per_prompt, "prompt")
        self.setting, self._constraints, self._own_end = setting, constraints, tables.end
        self._vocab, self._end_ids = tables.table.vocab_size, setting.end_ids or (tables.end,)
        self._share = setting.rows // max(len(grammars), 1)
        self._rows = {
            row: _Row(grammar, self._vocab, self._end_ids)
            for row in range(setting.rows)
            if (grammar := grammars[row // self._share]) is not None
        }
        is_text = [
            each for each in self._end_ids if 0 <= each < self._vocab and not tables.table.is_special_token(each)
        ]
        self._never_text = [tables.end, *is_text]  # which would end a row in the middle of its match
        self._found = np.zeros((setting.rows, -(-self._vocab // 32)), np.uint32)
        self._forced_ends = np.broadcast_to(setting.forced_end, setting.rows).tolist()

    def _compute(self, matching: dict[int, int], found: np.ndarray) -> None:
        """`matching` has rows by their place in `found`."""
        matchers = [(self._rows[row].matcher, place) for place, row in matching.items()]
        address, size, in_parallel = found.ctypes.data, found.strides[0], len(matching) >= _FEWEST_IN_PARALLEL
        if in_parallel:
            _executor(os.getpid()).unsafe_compute_mask_ptr(matchers, address, size, len(found))
        for matcher, place in matchers:
            if not in_parallel:
                matcher.unsafe_compute_mask_ptr(address + place * size, size)
            if matcher.is_error():
                self._meet_dead_end(matching[place])
                found[place] = 0

    def _meet_dead_end(self, row: int) -> None:
        state = self._rows[row]
        if not (error := state.matcher.get_error()).startswith(DEAD_END):
            name = self._constraints.name_of(row // self._share)
            raise RuntimeError(f"`{name}` is too complex for llguidance in row {row}: {error[:1000]}")
        state.restart()

    def _write(self, found: np.ndarray, words: np.ndarray) -> None:
        """For the model's vocabulary and the call's end ids. llguidance allows its own where a match is complete."""
        is_complete = found[:, self._own_end // 32] >> self._own_end % 32 & 1
        shared = min(found.shape[1], words.shape[1])
        words[:, :shared], words[:, shared:] = found[:, :shared], 0
        for word, bit in (divmod(each, 32) for each in self._never_text if each < 32 * shared):
            words[:, word] &= ~np.uint32(1 << bit)
        for word, bit in (divmod(each, 32) for each in self._end_ids if 0 <= each < 32 * words.shape[1]):
            words[:, word] |= is_complete << bit

    def allow(self, rows: list[int], tokens: list[np.ndarray | None], words: np.ndarray) -> list[int]:
        """Fills a bit plane for each of these rows, which has these `tokens` from the start on. None leaves it free.

        Returns the places of the rows that are in the middle of a match. One that has left its grammar is free too:
        it is padding, a beam with no chance or a wrong draft.
        """
        setting, matching, free, found = self.setting, {}, [], self._found[: len(rows)]
        for place, (row, own) in enumerate(zip(rows, tokens, strict=True)):
            state = self._rows.get(row)
            if state is None or own is None or setting.start + len(own) == self._forced_ends[row]:
                free.append(place)
            elif (count := state.follow(own)) == len(own) or state.matcher.is_error():
                matching[place] = row
            elif (setting.searches or not setting.end_ids) and own[count] in self._end_ids:  # and yet it goes on
                found[place] = 0
                found[place, self._own_end // 32] = 1 << self._own_end % 32
            else:
                free.append(place)
        self._compute(matching, found)
        self._write(found, words)
        if free:
            words[free] = 2**32 - 1
        return list(matching)

    def forced(self, row: int, tokens: np.ndarray) -> list[int]:
        """The tokens that must follow these."""
        state = self._rows.get(row)
        return state.matcher.compute_ff_tokens() if state and state.follow(tokens) == len(tokens) else []

    def check(self, sequences: np.ndarray) -> None:
        """Of the call's output, which may have fewer rows for each prompt."""
        setting, short = self.setting, []
        each = len(sequences) * setting.rows_per_prompt // setting.rows
        for index, tokens in enumerate(sequences[:, setting.start :]):
            row = index // each * setting.rows_per_prompt + index % each
            if (state := self._rows.get(row)) is None:
                continue
            count = state.follow(tokens)
            state.grammar.learn_from(state.matcher)
            if state.is_complete(int(tokens[count]) if count < len(tokens) else -1):
                continue
            if setting.searches and not count and not index % each:  # which has found no hypothesis
                raise RuntimeError(f"Cannot finish a beam of row {index // each}: {NO_TOKEN}")
            short.append(index)
        if short:
            named = ", ".join(map(str, short[:20])) + f" and {len(short) - 20} more" * (len(short) > 20)
            warnings.warn(
                f"Row{'s' * (len(short) > 1)} {named} stopped short of a complete match of "
                f"`{self._constraints.keyword}`. Raise `max_new_tokens`, or relax what else can end a row.",
                stacklevel=2,
            )
