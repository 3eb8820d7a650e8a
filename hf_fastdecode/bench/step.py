"""One sampling step, from bfloat16 logits to a token: repetition penalty, temperature, filter and draw."""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from .. import ops
from ..commands import first_line
from ..engine.plan import Plan
from ..engine.request import Record
from ..engine.token_step import Ends, Tokens, TokenStep
from ..ops import backend
from ..ops.penalties import no_ids
from ..ops.state import Draw, Progress
from ..processors import FusedPenaltyLogitsProcessor, FusedSamplingLogitsWarper
from . import logits as sources
from . import rivals
from .cells import Cell, add_options, cells
from .report import Row
from .timing import SEEDS, Work, check, read_time, replay_time, wall_times

__all__ = ["add_options", "cases"]

PENALTY, TEMPERATURE = 1.1, 0.7


def stock_filters(top_k: int, top_p: float) -> list[Any]:
    return [*([hf.TopKLogitsWarper(top_k)] if top_k else []), hf.TopPLogitsWarper(top_p)]


def stock_processors(top_k: int, top_p: float = 0.9) -> Any:
    first = [hf.RepetitionPenaltyLogitsProcessor(PENALTY), hf.TemperatureLogitsWarper(TEMPERATURE)]
    return hf.LogitsProcessorList(first + stock_filters(top_k, top_p))


def start_ours(processors: Any, logits: torch.Tensor, ids: torch.Tensor, draw: Draw) -> Work:
    """The step as the loop runs it, which also appends the token, counts it and checks for the end."""
    plan = Plan(processors, len(ids), backend.choose(ids.device))
    ends = Ends(ids.new_full((1, 1), logits.shape[1]), pad=0, pads_finished=True)
    step = TokenStep(plan, Tokens(ids, None), ids.shape[1], draw, Record(), ends)
    return lambda: step(logits)


def our_route(processors: Any, logits: torch.Tensor, ids: torch.Tensor) -> rivals.Route:
    """The same launches for a graph. The history stays as it is, like the rivals', and call `n` takes stock's noise
    for its draw `n` after `torch.manual_seed(0)`.
    """
    (rows, vocab), device = logits.shape, logits.device
    chosen = backend.choose(device)
    history = chosen.ops.History(rows, vocab, device, counts=False)
    history.add(ids, None, counted=False)
    stage = Plan(processors, rows, chosen).links[0].stage
    assert stage is not None
    scoring = chosen.ops.Scoring(stage, rows, vocab, device, history=history)
    finished, failed = torch.zeros(2, rows, dtype=torch.bool, device=device)
    progress = Progress(finished=finished, failed=failed, end_ids=ids.new_full((1, 1), vocab), pad=0)
    sampler = chosen.ops.Sampler(scoring, Draw(position=(0, 0)), progress)
    tokens, empty = ids.new_empty(rows), no_ids(rows, device)

    def route(call: int) -> torch.Tensor:
        sampler(logits, empty, call, tokens, None)
        return tokens

    return route


def _in_a_users_loop(task: rivals.Task) -> dict[str, Work]:
    """The two ops, on counts as the rivals have theirs. And the two processors, which read all ids and draw nothing."""
    logits, ids, counts = task.logits, task.ids, ops.TokenCounts(len(task.ids), task.logits.shape[1], task.ids.device)
    counts.update(ids, prompt=True)
    filters: dict[str, Any] = {"temperature": TEMPERATURE, "top_k": task.top_k, "top_p": task.top_p}
    penalties, warper = FusedPenaltyLogitsProcessor(PENALTY, presence_penalty=0.5), FusedSamplingLogitsWarper(**filters)

    def draw() -> torch.Tensor:
        scores = ops.apply_penalties(logits, counts, repetition_penalty=PENALTY)
        return ops.sample(scores, **filters, logprobs=False).tokens

    return {"ops": draw, "processors": lambda: warper(ids, penalties(ids, logits))}


def _is_sound(route: rivals.Route, task: rivals.Task, what: str) -> bool:
    """Rivals have their own noise and split ties their own way, so a token need only score as well as a survivor."""
    scores = hf.LogitsProcessorList(stock_processors(0)[:2])(task.ids, task.logits.float())
    kept = hf.LogitsProcessorList(stock_filters(task.top_k, min(task.top_p + 0.05, 1.0)))(task.ids, scores)
    lowest = kept.nan_to_num(neginf=torch.inf).amin(1)
    try:
        if all((scores.gather(1, route(call).long()[:, None])[:, 0] >= lowest - 1e-3).all() for call in range(4)):
            return True
        problem = "it drew a token that the filters remove"
    except (RuntimeError, ValueError) as error:
        problem = first_line(error)
    print(f"{what} is left out: {problem}", file=sys.stderr)
    return False


def _start_rival(route: rivals.Route) -> Work:
    calls = itertools.count()
    return lambda: route(next(calls))


def _measure(arguments: argparse.Namespace, device: torch.device, cell: Cell) -> Row:
    logits = sources.make(cell.logits, cell.batch, cell.vocab, arguments, device)
    ids, processors = sources.history(cell.batch, 1024, cell.vocab, device), stock_processors(cell.top_k, cell.top_p)

    def stock(call: int = 0) -> torch.Tensor:
        return torch.multinomial(processors(ids, logits.to(torch.float32, copy=True)).softmax(-1), 1)[:, 0]

    start = functools.partial(start_ours, processors, logits, ids, Draw())
    torch.manual_seed(0)
    expected = [stock(), stock()]
    torch.manual_seed(0)
    drawn: Any = start()()
    check(torch.equal(drawn, expected[0]), str(cell))

    gpu: dict[str, float | None] = dict.fromkeys(["stock", *rivals.NAMES, "our"])
    starts: list[tuple[str, Callable[[], Work]]] = [("stock", lambda: stock), ("our", start)]
    if device.type == "cuda" and backend.choose(device).name == "triton":
        ours = our_route(processors, logits, ids)
        check(torch.equal(ours(1), expected[1]), f"{cell} in a graph")
        gpu["stock"], gpu["our"] = replay_time(stock, 3, device, 4), replay_time(ours, arguments.rounds, device)
    task = rivals.Task(logits, ids, PENALTY, TEMPERATURE, cell.top_k, cell.top_p)
    for name, routes in rivals.routes(task, SEEDS).items():
        sound = [route for route in routes if _is_sound(route, task, f"a route of {name} for {cell}")]
        starts += [(name, functools.partial(_start_rival, route)) for route in sound]
        gpu[name] = min((replay_time(route, arguments.rounds, device) or 0.0 for route in sound), default=None)

    own = _in_a_users_loop(task)
    starts += [(name, functools.partial(own.__getitem__, name)) for name in own]
    times = wall_times([start for _, start in starts], arguments.rounds, device)
    wall = {
        name: min((t for t, each in zip(times, starts, strict=True) if each[0] == name), default=None)
        for name in (*gpu, *own)
    }
    best = min(filter(None, map(gpu.get, rivals.NAMES)), default=None)
    return {
        **cell._asdict(),
        **{f"{name}_gpu_us": time for name, time in gpu.items()},
        "read_us": read_time(logits),
        "over_best_rival": best and gpu["our"] and best / gpu["our"],
        **{f"{name}_wall_us": time for name, time in wall.items()},
    }


def cases(arguments: argparse.Namespace, device: torch.device) -> list[Callable[[], Row]]:
    return [functools.partial(_measure, arguments, device, cell) for cell in cells(arguments, device)]
