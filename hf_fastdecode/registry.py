"""What is kept about each model: its options, its graphs and its last `Run`.

None of it is stored on the model, so its copies and saved files carry no trace. The tables are weak, and their values
never refer to a model.
"""

import itertools
import threading
import weakref
from typing import Any

from .generation.call import Options
from .generation.report import Run
from .runner.graph_cache import GraphCache
from .switches import Switches

Runs = weakref.WeakKeyDictionary[Any, tuple[int, Run]]  # each model's last, with its time

lock = threading.RLock()
switches = Switches()
_graph_caches: "weakref.WeakKeyDictionary[Any, GraphCache]" = weakref.WeakKeyDictionary()
_runs: Runs = weakref.WeakKeyDictionary()
_thread = threading.local()  # whose `runs` are those of this thread's calls
_clock = itertools.count()


def options_of(model: Any) -> Options | None:
    with lock:
        return switches.get(model)


def graph_cache_of(model: Any) -> GraphCache:
    with lock:
        keeps_graphs = (now := switches.get(model)) is not None and now.fast_forward
        return (_graph_caches if keeps_graphs else {}).setdefault(model, GraphCache())


def fit_prefix_cache(model: Any) -> None:
    """To the model's options, and to whether it is training."""
    if (cache := _graph_caches.get(model)) is None:
        return
    options = options_of(model)
    if options is None or not options.fast_forward or not options.caches_prefixes(is_training=model.training):
        cache.prefixes.clear()
    else:
        cache.prefixes.configure(options.prefix_bytes, cache.prefixes.device)


def free_unwanted_caches() -> None:
    """After a change of the switches, and under the same lock."""
    for model in list(_graph_caches):
        fit_prefix_cache(model)
        if (options := switches.get(model)) is None or not options.fast_forward:
            del _graph_caches[model]


def _own_runs() -> Runs:
    return vars(_thread).setdefault("runs", weakref.WeakKeyDictionary())


def has_run(model: Any) -> bool:
    return model in _runs


def note_run(model: Any, run: Run) -> None:
    _runs[model] = _own_runs()[model] = (next(_clock), run)


def newest_run(models: list[Any]) -> Run | None:
    """In this thread, or else in any."""
    for table in (_own_runs(), _runs):
        if runs := [table[each] for each in models if each in table]:
            return max(runs, key=lambda entry: entry[0])[1]
    return None
