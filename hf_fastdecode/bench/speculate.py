"""`speculate` beside our own plain decoding: whole calls on real weights, and one step of a large model."""

import argparse
import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..commands import DEFAULT_MODEL, CommandError, first_line, load_model, positive_int, timed
from ..generation.report import Run
from ..model.heads.eagle import Eagle3Head
from ..patching import last_run, patch
from . import heads
from .logits import history
from .report import Row
from .texts import TASKS
from .workloads import CHAT, build_model

_STEP, _DRAFTS = "step", 7
_SETTINGS: dict[str, dict[str, Any]] = {
    "edit": {"do_sample": False},
    "correct": {"do_sample": False},
    "chat": {"do_sample": True, "temperature": 0.7},
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--task", nargs="+", choices=[*TASKS, _STEP], help="(all, or on a CPU all but the step)")
    parser.add_argument("--request", type=int, choices=range(4), default=0, help="the one to begin with (%(default)s)")
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME", help="a chat model (%(default)s)")
    parser.add_argument("--draft", metavar="NAME", help="a draft model, in place of n-grams")
    parser.add_argument("--head", metavar="NAME", help="an EAGLE-3 head, in place of n-grams")
    parser.add_argument("--drafts", type=positive_int, metavar="N", help="in each step, in place of the rule's number")
    parser.add_argument("--step-model", default="llama-3.1-8b", metavar="NAME", help="as in `generate` (%(default)s)")
    parser.add_argument("--step-head", choices=["eagle", "mtp"], help="drafts for that model, with random weights")
    parser.add_argument("--new-tokens", type=positive_int, default=256, metavar="N", help="at most (%(default)s)")


class _Timing(NamedTuple):
    output: torch.Tensor
    run: Run
    seconds: float


def _time(model: Any, calls: list[dict[str, Any]], rounds: int) -> list[_Timing]:
    """Rounds alternate among the calls, after one that compiles and captures."""
    found: list[list[_Timing]] = [[] for _ in calls]
    for _, (call, timings) in itertools.product(range(1 + rounds), zip(calls, found, strict=True)):
        output, seconds = timed(functools.partial(model.generate, **call), model.device)
        used = last_run(model)
        assert used is not None
        if reason := next((each for each in used.reasons if "`speculate`" in each), None):
            raise CommandError(reason)
        timings.append(_Timing(output, used, seconds))
    return [each[-1]._replace(seconds=statistics.median(one.seconds for one in each[1:])) for each in found]


@functools.cache
def _loaded(name: str, device: torch.device) -> tuple[Any, Any]:
    model, tokenizer = load_model(name, device)
    return patch(model.to(torch.bfloat16) if device.type == "cuda" else model, prefix_cache=False), tokenizer


@functools.cache
def _head(name: str, device: torch.device, dtype: torch.dtype) -> Eagle3Head:
    try:
        return Eagle3Head.from_pretrained(name, dtype=dtype).to(device)
    except ValueError as error:
        raise CommandError(first_line(error)) from error


def _row(task: str, batch: int, plain: float, ours: float, used: Run, same: bool | None) -> Row:
    times = {"plain_ms": 1e3 * plain, "our_ms": 1e3 * ours, "speedup": plain / ours}
    return {
        "task": task,
        "batch": batch,
        **times,
        "drafter": used.drafter,
        "drafted": used.drafted,
        "accepted": used.accepted,
        "same_text": same,
    }


def _whole_call(arguments: argparse.Namespace, device: torch.device, task: str, batch: int) -> Row:
    """In half precision the two texts may part, so the times are for each token that was made."""
    model, tokenizer = _loaded(arguments.model, device)
    requests = itertools.islice(itertools.cycle(TASKS[task]), arguments.request, arguments.request + batch)
    chats = [[{"role": "user", "content": each}] for each in requests]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(texts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt").to(
        device
    )
    call = {**inputs, **_SETTINGS[task], "max_new_tokens": arguments.new_tokens, "pad_token_id": 0}
    call |= {"seed": 0} if call["do_sample"] else {}
    drafter = _head(arguments.head, device, model.dtype) if arguments.head else True
    drafter = _loaded(arguments.draft, device)[0] if arguments.draft else drafter
    drafting = {"speculate": drafter, "speculate_tokens": arguments.drafts}
    plain, ours = _time(model, [call, call | drafting], arguments.rounds)
    times = [each.seconds / int(each.output[:, inputs.input_ids.shape[1] :].count_nonzero()) for each in (plain, ours)]
    return _row(task, batch, times[0], times[1], ours.run, torch.equal(plain.output, ours.output))


def _step(arguments: argparse.Namespace, device: torch.device, batch: int) -> Row:
    """The time that further steps add to a call. A bias makes every draft right, so that every token is drawn."""
    model, drafts = patch(build_model(arguments.step_model, device), prefix_cache=False), arguments.drafts or _DRAFTS
    ids = history(batch, 128, model.config.vocab_size, device)
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0, "seed": 0, **CHAT}
    call["logit_bias"] = {3: 100.0}
    drafter = heads.eagle_for(model) if arguments.step_head == "eagle" else True
    calls = [
        call | drafting | {"min_new_tokens": tokens, "max_new_tokens": tokens}
        for drafting in ({}, {"speculate": drafter, "speculate_tokens": drafts})
        for tokens in (2, 2 + drafts + arguments.new_tokens)
    ]
    with tempfile.TemporaryDirectory() as folder:
        if arguments.step_head == "mtp":
            heads.give_an_mtp_layer(model, folder)
        timings = _time(model, calls, arguments.rounds)

    def of_a_step(short: _Timing, long: _Timing, width: int) -> float:
        steps = ((long.run.decode_tokens or 0) - (short.run.decode_tokens or 0)) / (batch * width)
        return (long.seconds - short.seconds) / steps

    plain, ours = of_a_step(timings[0], timings[1], 1), of_a_step(timings[2], timings[3], 1 + drafts)
    return _row(_STEP, batch, plain, ours, timings[3].run, None)


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    if arguments.draft and arguments.head:
        raise CommandError("--draft and --head both name a source of drafts")
    sizes = {"edit": [1, 8], "correct": [1, 8], "chat": [1, 8, 64], _STEP: [1]}
    return [
        functools.partial(_step, arguments, device, batch)
        if task == _STEP
        else functools.partial(_whole_call, arguments, device, task, batch)
        for task in arguments.task or [*TASKS, *[_STEP] * (device.type == "cuda")]
        for batch in arguments.batch or sizes[task]
    ]
