"""`GrammarLogitsProcessor`, and the processor that stands for it or for the keywords in one patched call."""

import math
import threading
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import LogitsProcessor

from ..grammars.constraints import Constraints, read_constraints
from ..grammars.masks import NO_TOKEN, Masks
from ..hf import loops
from ..ops.scoring import unpack_plane
from ..ops.stage import Stage

_lock = threading.Lock()
_calls = WeakIdKeyDictionary()  # by the processor, and then by the call's config or the thread


class CallGrammar(LogitsProcessor):
    """The constraints of one call, whose ids have this `shape` at its start.

    With no `call`, as in a user's own loop, each row is a prompt. `limits` are each row's `max_new_tokens`.
    """

    _label = "GrammarLogitsProcessor"

    def __init__(
        self,
        constraints: Constraints,
        tokenizer: Any,
        shape: tuple[int, int],
        call: loops.Generating | None,
        limits: np.ndarray | None = None,
    ) -> None:
        from ..grammars.matchers import Matchers, Setting  # which imports llguidance

        rows, length = shape
        setting = Setting(rows, 1, length)
        if call is not None:
            (model, config), (pad, eos) = call, loops.special_tokens(call.config)
            last = config.max_length - 1 - (0 if limits is None else limits.max() - limits)
            setting = Setting(
                rows,
                loops.rows_per_prompt(config),
                start=length + (length == 1 and config.forced_bos_token_id is not None),
                end_ids=tuple(eos or ()),
                pad=pad,
                forced_end=-1 if config.forced_eos_token_id is None else last,
                searches=config.num_beams > 1,
                begins_a_text=bool(model.config.is_encoder_decoder),
            )
        self.matchers = Matchers(constraints, tokenizer, setting)

    def stage(self) -> Stage:
        return Stage(grammar=Masks(self.matchers))

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        setting, (rows, vocab) = self.matchers.setting, scores.shape
        if rows != setting.rows:
            raise ValueError(f"A constraint needs scores for each of its call's {setting.rows} rows, but got {rows}.")
        generated = input_ids[:, setting.start :].long().cpu().numpy()
        tokens = [None if input_ids.shape[1] < setting.start else each for each in generated]
        words = np.empty((rows, -(-vocab // 32)), np.uint32)
        matching = self.matchers.allow(list(range(rows)), tokens, words)
        allowed = unpack_plane(torch.from_numpy(words.view(np.int32)).to(scores.device), vocab)
        scores = scores.masked_fill(~allowed, -math.inf)
        if not setting.searches:  # where other beams can go on
            is_empty = (scores.amax(1) == -math.inf).tolist()
            if stuck := [row for row in matching if is_empty[row]]:
                raise RuntimeError(f"Cannot sample row {stuck[0]} at step {generated.shape[1]}: {NO_TOKEN}")
        return scores


class GrammarLogitsProcessor(LogitsProcessor):
    """Lets each row generate only text that matches a constraint. It works on patched and unpatched models alike.

    Args:
        json_schema: a dict, JSON text or a Pydantic class.
        regex: a pattern that the whole text must match.
        grammar: a grammar in Lark's syntax.

    Each is one value, or a list with one for each prompt, in which None leaves a prompt free. Every `generate()` call
    starts a new match. In a loop of your own, a match goes on while the ids grow by one column from call to call.
    """

    def __init__(self, tokenizer: Any, *, json_schema: Any = None, regex: Any = None, grammar: Any = None) -> None:
        from ..grammars.compiling import compile_all  # which imports llguidance

        constraints = read_constraints({"json_schema": json_schema, "regex": regex, "grammar": grammar})
        if constraints is None:
            raise ValueError("GrammarLogitsProcessor needs `json_schema`, `regex` or `grammar`.")
        compile_all(constraints, tokenizer, begins_a_text=False)
        self._tokenizer, self._constraints = tokenizer, constraints

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        call, (rows, length) = loops.call_in_progress(), input_ids.shape
        key = threading.current_thread() if call is None else call.config
        with _lock:
            calls = _calls.setdefault(self, WeakIdKeyDictionary())
        grammar, prompts, last = calls.get(key, (None, input_ids, length))
        goes_on = grammar is not None and torch.equal(input_ids[:, : prompts.shape[1]], prompts)
        if grammar is None or (call is None and not (goes_on and length == last + 1)):
            grammar, prompts = CallGrammar(self._constraints, self._tokenizer, (rows, length), call), input_ids.clone()
        calls[key] = grammar, prompts, length
        return grammar(input_ids, scores)
