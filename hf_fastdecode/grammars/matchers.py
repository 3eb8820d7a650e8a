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
from .compiling import DEAD_END, THREADS, Grammar, compile_all, llguidance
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
    pad: int | None = None
    searches: bool = False
    begins_a_text: bool = False


@functools.cache
def _executor(process: int) -> Any:
    """A forked process has none of its parent's threads."""
    return llguidance.LLExecutor(THREADS)


class _Row:
    def __init__(self, grammar: Grammar, index: int, vocab: int, end_ids: tuple[int, ...]) -> None:
        self.grammar, self._index, self._vocab, self._end_ids = grammar, index, vocab, end_ids
        self.restart()

    def restart(self, *, with_new_lexer: bool = False) -> None:
        self.matcher, self._taken = self.grammar.new_matcher(self._index, with_new_lexer=with_new_lexer), b""

    def _is_text(self, token: int) -> bool:
        return 0 <= token < self._vocab and token not in self._end_ids

    def follow(self, tokens: np.ndarray) -> int:
        """Takes as many of them as the grammar allows, up to an end id, and returns their number."""
        count = self._follow(tokens)
        if self.matcher.is_error():  # Other rows and calls may have filled its lexer.
            self.restart(with_new_lexer=True)
            count = self._follow(tokens)
        return count

    def _follow(self, tokens: np.ndarray) -> int:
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

    def _mask_of(self, matcher: Any) -> np.ndarray:
        """llguidance's own has a bit to spare, which may take another word."""
        return np.frombuffer(matcher.compute_bitmask(), np.uint32)[: -(-self._vocab // 32)]

    def mask_with_new_lexer(self) -> np.ndarray:
        tokens = np.frombuffer(self._taken, np.int64)
        self.restart(with_new_lexer=True)
        self._follow(tokens)
        return self._mask_of(self.matcher)

    def mask_of_any_spelling(self) -> np.ndarray:
        other = self.grammar.unforced.new_matcher(self._index)
        other.consume_tokens(np.frombuffer(self._taken, np.int64).tolist())
        return self._mask_of(other) * (not other.is_error())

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
            row: _Row(grammar, row, self._vocab, self._end_ids)
            for row in range(setting.rows)
            if (grammar := grammars[row // self._share]) is not None
        }
        known = (each for each in self._end_ids if 0 <= each < self._vocab)
        is_text = itertools.filterfalse(tables.table.is_special_token, known)
        self._never_text = [tables.end, *is_text]  # which would end a row in the middle of its match
        self._found = np.zeros((setting.rows, -(-self._vocab // 32)), np.uint32)
        self._forced_ends = np.broadcast_to(setting.forced_end, setting.rows).tolist()

    def _compute(self, matching: dict[int, int], found: np.ndarray) -> None:
        """Writes llguidance's masks into `found`. `matching` maps each row of `found` to a row of the call."""
        matchers = [(self._rows[row].matcher, place) for place, row in matching.items()]
        address, size, in_parallel = found.ctypes.data, found.strides[0], len(matching) >= _FEWEST_IN_PARALLEL
        if in_parallel:
            _executor(os.getpid()).unsafe_compute_mask_ptr(matchers, address, size, len(found))
        for matcher, place in matchers:
            if not in_parallel:
                matcher.unsafe_compute_mask_ptr(address + place * size, size)
            if matcher.is_error():
                found[place] = self._mask_after_error(matching[place])

    def _respell(self, matching: dict[int, int], found: np.ndarray) -> None:
        """A forced token is wrong if the tokenizer changes what it encodes, as a normaliser or an added token does."""
        words = found.argmax(1)
        for place, (word, bits) in enumerate(
            zip(words.tolist(), found[range(len(found)), words].tolist(), strict=True)
        ):
            if bits.bit_count() == 1 and place in matching and (state := self._rows[matching[place]]).grammar.forces:
                token = 32 * word + bits.bit_length() - 1
                matcher = state.matcher
                if not (matcher.is_accepting() if token == self._own_end else matcher.validate_tokens([token])):
                    found[place] = state.mask_of_any_spelling()

    def _too_complex(self, row: int) -> RuntimeError:
        name, error = self._constraints.name_of(row // self._share), self._rows[row].matcher.get_error()
        return RuntimeError(f"`{name}` is too complex for llguidance in row {row}: {error[:1000]}")

    def _mask_after_error(self, row: int) -> np.ndarray | int:
        state = self._rows[row]
        if not state.matcher.get_error().startswith(DEAD_END):
            mask = state.mask_with_new_lexer()
            if not state.matcher.is_error():
                return mask
            if not state.matcher.get_error().startswith(DEAD_END):
                raise self._too_complex(row)
        state.restart()
        return 0

    def _write(self, found: np.ndarray, words: np.ndarray) -> None:
        """Copies masks to the model's vocabulary size, with the call's end ids in place of the tokenizer's."""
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
            elif (count := state.follow(own)) == len(own):
                matching[place] = row
            elif state.matcher.is_error():
                raise self._too_complex(row)
            elif (setting.searches or not setting.end_ids) and own[count] in self._end_ids:  # and yet it goes on
                found[place] = 0
                found[place, self._own_end // 32] = 1 << self._own_end % 32
            else:
                free.append(place)
        self._compute(matching, found)
        self._respell(matching, found)
        self._write(found, words)
        if free:
            words[free] = 2**32 - 1
        return list(matching)

    def forced(self, row: int, tokens: np.ndarray) -> list[int]:
        """The tokens that must follow these."""
        state = self._rows.get(row)
        if state is None or state.follow(tokens) < len(tokens):
            return []
        forced = state.matcher.compute_ff_tokens()
        return forced[: state.matcher.validate_tokens(forced)]

    def check(self, sequences: np.ndarray) -> None:
        """Raises if an output row breaks its constraint, and warns if one is cut short.

        Beam search may return fewer rows for each prompt than it ran.
        """
        setting, short = self.setting, []
        each = len(sequences) * setting.rows_per_prompt // setting.rows
        for index, tokens in enumerate(sequences[:, setting.start :]):
            row = index // each * setting.rows_per_prompt + index % each
            if (state := self._rows.get(row)) is None:
                continue
            count = state.follow(tokens)
            following = int(tokens[count]) if count < len(tokens) else -1
            has_ended = following in self._end_ids or setting.start + count == self._forced_ends[row]
            is_best = not (setting.searches and index % each)  # If few texts match, later beams may be padding.
            if setting.searches and is_best and not count and not (has_ended and state.is_complete(following)):
                raise RuntimeError(f"Cannot finish a beam of row {index // each}: {NO_TOKEN}")
            if is_best and not has_ended and following not in (-1, setting.pad):
                cause = "Code of yours has undone a ban or rewritten the ids, or the scores hold NaN."
                raise RuntimeError(f"Row {index} has left its constraint at step {count}. {cause}")
            if not state.is_complete(following):
                short.append(index)
        if short:
            named = ", ".join(map(str, short[:20])) + f" and {len(short) - 20} more" * (len(short) > 20)
            warnings.warn(
                f"Row{'s' * (len(short) > 1)} {named} stopped short of a complete match of "
                f"`{self._constraints.keyword}`. Raise `max_new_tokens`, or relax what else can end a row.",
                stacklevel=2,
            )
