"""`patch`, `unpatch`, `patched` and `last_run`: the only code that changes transformers' classes.

`generate()` looks its loops up on the class, so some methods of `GenerationMixin` and of other classes are wrapped
while any model is patched, and each wrapper steps aside for the other models.
Nothing is stored on a model, so its copies and saved files carry no trace. The tables here are weak, and their values
never refer to a model.
"""

import contextlib
import contextvars
import functools
import inspect
import itertools
import numbers
import reprlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import GenerationMixin

from .generation.alignment import warp
from .generation.call import Call, Options, unknown_loop
from .generation.head_start import start_compiling
from .generation.keywords import NEW
from .generation.own_loop import OwnLoop
from .generation.report import Run, logger
from .generation.stop_strings import with_built_criterion
from .hf import loops, shortcuts
from .kernels.ahead import one_call
from .model import images
from .model.copies import with_changes
from .model.formats.keeping import leave_to_stock
from .model.patched.rebinding import with_global
from .ops import checks
from .runner.graph_cache import GraphCache
from .switches import Switches

Model = TypeVar("Model")
Method = Callable[..., Any]
Runs = weakref.WeakKeyDictionary[Any, tuple[int, Run]]  # each model's last, with its time

_lock = threading.RLock()
_switches = Switches()
_holders: set[object] = set()  # of the wrappers: a call in progress needs them to its end, whoever unpatches meanwhile
_runs: Runs = weakref.WeakKeyDictionary()
_thread = threading.local()  # whose `runs` are those of this thread's calls
_keywords_beside = WeakIdKeyDictionary()  # by a config: this package's keywords, for a loop that is entered directly
_graph_caches: "weakref.WeakKeyDictionary[Any, GraphCache]" = weakref.WeakKeyDictionary()
_clock = itertools.count()
_installed: dict[str, tuple[Method, Method]] = {}  # name -> (stock, wrapper)
_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("hf_fastdecode_call", default=None)
_interceptor: contextvars.ContextVar[Callable[[Any, Options | None], Call] | None] = contextvars.ContextVar(
    "hf_fastdecode_interceptor", default=None
)


def options_of(model: Any) -> Options | None:
    with _lock:
        return _switches.get(model)


def graph_cache_of(model: Any) -> GraphCache:
    with _lock:
        keeps_graphs = (now := _switches.get(model)) is not None and now.fast_forward
        return (_graph_caches if keeps_graphs else {}).setdefault(model, GraphCache())


def _own_runs() -> Runs:
    return vars(_thread).setdefault("runs", weakref.WeakKeyDictionary())


@contextlib.contextmanager
def _holding_the_wrappers() -> Iterator[None]:
    holder = object()
    try:
        with _lock:
            _holders.add(holder)
            if not _switches:  # Otherwise the wrappers are in place, and must stay.
                _apply()
        yield
    finally:
        with _lock:
            _holders.discard(holder)
            if not _switches:
                _apply()


@contextlib.contextmanager
def intercepting(make_call: Callable[[Any, Options | None], Call]) -> Iterator[None]:
    """In this context alone, every `generate()` goes to such a call, which is given the model and its options."""
    token = _interceptor.set(make_call)
    try:
        with _holding_the_wrappers():
            yield
    finally:
        _interceptor.reset(token)


@contextlib.contextmanager
def _new_call(model: Any) -> Iterator[Call | None]:
    """None for a model that is not patched."""
    options, make_call = options_of(model), _interceptor.get()
    if make_call is not None:
        yield make_call(model, options)
    elif options is None:
        yield None
    else:
        with _holding_the_wrappers(), one_call():
            if model not in _runs:  # It may have moved to the GPU since `patch`, or be one of all models.
                start_compiling(model)
            call = Call(model, options, graph_cache_of(model), _current.get())
            try:
                yield call
            finally:
                if call.run is not None:
                    _runs[model] = _own_runs()[model] = (next(_clock), call.run)
                    logger.debug("%s.generate()\n%s", type(model).__name__, call.run)


def _keywords_for(config: Any) -> dict[str, Any]:
    return {} if config is None else _keywords_beside.get(config, {})


@contextlib.contextmanager
def _call_for(model: Any, config: Any) -> Iterator[Call | None]:
    """The call in progress. A few models enter the inner methods without `GenerationMixin.generate`."""
    call = _current.get()
    if call is not None and call.model is model:
        yield call
        return
    with _new_call(model) as call:
        if call is not None:
            call.take({"generation_config": config, **_keywords_for(config)}, None)
        yield call


def _wrap_generate(stock: Method) -> Method:
    names = list(inspect.signature(stock).parameters)[2:]

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _new_call(self) as call:
            if call is None:
                return stock(self, *args, **kwargs)
            token = _current.set(call)
            try:
                return call.generate(stock, args[:1], dict(**dict(zip(names, args[1:], strict=False)), **kwargs))
            finally:
                _current.reset(token)

    return generate


def _wrap_prepare_config(stock: Method) -> Method:
    def prepare(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = options_of(self) is not None or _interceptor.get() is not None
        if not is_ours or not loops.enters_loop_directly(self):
            return stock(self, generation_config, *args, **kwargs)
        keywords = _keywords_for(generation_config) | {name: kwargs.pop(name) for name in NEW if name in kwargs}
        config, rest = stock(self, generation_config, *args, **kwargs)
        _keywords_beside[config] = keywords
        return config, rest

    return prepare


def _wrap_get_processors(stock: Method) -> Method:
    names = list(inspect.signature(stock).parameters)[1:]

    def get_processors(self: Any, *args: Any, **kwargs: Any) -> Any:
        built = stock(self, *args, **kwargs)
        if not loops.has_known_seams():
            return built
        given = dict(zip(names, args, strict=False), **kwargs)
        with _call_for(self, given["generation_config"]) as call:
            return built if call is None else call.processors(built, given)

    return get_processors


def _wrap_get_criteria(stock: Method) -> Method:
    def get_criteria(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _current.get()
        if call is not None and call.model is self and {"generation_config", "stopping_criteria"} <= kwargs.keys():
            kwargs = with_built_criterion(kwargs)
        return stock(self, *args, **kwargs)

    return get_criteria


def _wrap_loop(name: str, stock: Method) -> Method:
    names = list(inspect.signature(stock).parameters)[1:]

    def loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _call_for(self, kwargs.get("generation_config")) as call:
            if call is None or not loops.has_known_seams():
                return stock(self, *args, **kwargs)
            if not loops.is_known_loop(name, stock, kwargs.get("generation_config")):
                call.fall_back([unknown_loop(stock)], self.device)
                return stock(self, *args, **kwargs)
            named = dict(zip(names, args, strict=False))
            return call.decode(name, stock, **named, **kwargs)

    return loop


def _wrap_align(stock: Method) -> Method:
    def align(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (stock if options_of(self) is None else with_global(stock, loops.WARP, warp))(self, *args, **kwargs)

    return align


def _wrap_misplaced_settings(stock: Method) -> Method:
    return lambda config: stock(config) if _current.get() is None else shortcuts.generation_settings(config, stock)


def _wrap_encode_media(stock: Method) -> Method:
    def encode(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = (options := options_of(self)) is not None and options.fast_forward
        changes = images.encoding_each_once(self) if is_ours else None
        return stock(with_changes(self, changes)[self] if changes else self, *args, **kwargs)

    return encode


def _own_loop_of(model: Any) -> OwnLoop | None:
    return call.own_loop if (call := _current.get()) is not None and call.model is model else None


def _wrap_may_compile(stock: Method) -> Method:
    return lambda self, *args, **kwargs: _own_loop_of(self) is not None or stock(self, *args, **kwargs)


def _wrap_compiled_call(stock: Method) -> Method:
    def compiled_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (loop := _own_loop_of(self)) is not None:
            return loop.replay
        leave_to_stock(self)
        return stock(self, *args, **kwargs)

    return compiled_call


def _wrap_train(stock: Method) -> Method:
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        if (cache := _graph_caches.get(self)) is not None:
            _fit_prefix_cache(self, cache, options_of(self))
        return result

    return train


def _fit_prefix_cache(model: Any, cache: GraphCache, options: Options | None) -> None:
    if options is None or not options.fast_forward or not options.caches_prefixes(is_training=model.training):
        cache.prefixes.clear()
    else:
        cache.prefixes.configure(options.prefix_bytes, cache.prefixes.device)


_WRAPPERS: dict[str, Callable[[Method], Method]] = {
    loops.GENERATE: _wrap_generate,
    loops.PREPARE_CONFIG: _wrap_prepare_config,
    loops.GET_PROCESSORS: _wrap_get_processors,
    loops.GET_CRITERIA: _wrap_get_criteria,
    loops.SAMPLE: functools.partial(_wrap_loop, loops.SAMPLE),
    loops.BEAM_SEARCH: functools.partial(_wrap_loop, loops.BEAM_SEARCH),
    loops.ALIGN: _wrap_align,
    loops.MISPLACED_SETTINGS: _wrap_misplaced_settings,
    loops.ENCODE_MEDIA: _wrap_encode_media,
    loops.TRAIN: _wrap_train,
    loops.MAY_COMPILE: _wrap_may_compile,
    loops.COMPILED_CALL: _wrap_compiled_call,
}


def _apply() -> None:
    """Wraps the methods if any model is patched, and else restores them. Frees the graphs that are no longer wanted."""
    for model, cache in list(_graph_caches.items()):
        _fit_prefix_cache(model, cache, options := _switches.get(model))
        if options is None or not options.fast_forward:
            del _graph_caches[model]
    wanted = bool(_switches or _holders)
    for name, wrap in _WRAPPERS.items():
        owner = loops.owner_of(name)
        present = vars(owner).get(name)
        if wanted and name not in _installed and present is not None:
            _installed[name] = (present, functools.wraps(present)(wrap(present)))
            setattr(owner, name, _installed[name][1])
        # A wrapper that another library has wrapped in turn must stay. It does nothing for an unpatched model.
        elif not wanted and name in _installed and present is _installed[name][1]:
            setattr(owner, name, _installed.pop(name)[0])


def generators(model: Any) -> list[Any]:
    """The modules that decode when `model.generate` is called: itself, or those inside PEFT and other wrappers."""
    found = (
        [each for each in model.modules() if isinstance(each, GenerationMixin)]
        if isinstance(model, torch.nn.Module)
        else []
    )
    if not found:
        hint = " For a pipeline, pass its `.model`." if hasattr(model, "preprocess") else ""
        raise TypeError(f"Expected a transformers model that has generate(), but got a {type(model).__name__}.{hint}")
    return found


def _prefix_cache(value: Any) -> bool | int:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"`prefix_cache` must be True, False or a number of bytes, but is {reprlib.repr(value)}.")
    return int(checks.number("prefix_cache", value, checks.COUNT))


def _checked(model: Any, prefix_cache: Any, **flags: bool) -> tuple[list[Any] | None, Options]:
    options = Options(
        **{name: checks.flag(name, value) for name, value in flags.items()}, prefix_cache=_prefix_cache(prefix_cache)
    )
    if options.prefix_bytes and not options.fast_forward:
        raise ValueError("A size for `prefix_cache` needs `fast_forward=True`, or no call could use it.")
    if options.require_graph and not options.fast_forward:
        raise ValueError("`require_graph=True` needs `fast_forward=True`, or no call could run.")
    if options.trust_code and not options.fast_forward:
        raise ValueError("`trust_code=True` needs `fast_forward=True`, or no code would be replayed.")
    return None if model is None else generators(model), options


def patch(
    model: Model | None = None,
    fast_forward: bool = True,
    strict: bool = False,
    *,
    require_graph: bool = False,
    prefix_cache: bool | int = True,
    trust_code: bool = False,
) -> Model:
    """Makes `model.generate()` run the fused kernels, and returns the model. With no model, it does so for all.

    It returns at once. Kernels that are not on disk yet begin to compile in the background.

    Args:
        fast_forward: allows a faster forward, whose logits may round differently from stock's. False keeps their bits.
        strict: raise where a call would fall back to the stock loop.
        require_graph: raise where the forward would run eagerly, in either loop.
        prefix_cache: keep the keys and values of repeated prompts between calls. A number is a limit in bytes.
        trust_code: vouches that the model's own code, such as remote code or a subclass, has no side effects in Python.
            It is then replayed like the libraries' code.
    """
    models, options = _checked(
        model,
        prefix_cache,
        fast_forward=fast_forward,
        strict=strict,
        require_graph=require_graph,
        trust_code=trust_code,
    )
    with _lock:
        _switches.set(models, options)
        _apply()
    for each in models or ():
        start_compiling(each)
    return model  # type: ignore[return-value]


def unpatch(model: Any = None) -> None:
    """Gives `model` stock's `generate()` back. With no model, undoes every `patch`."""
    with _lock:
        _switches.set(None if model is None else generators(model), None)
        _apply()


@contextlib.contextmanager
def patched(
    model: Model | None = None,
    fast_forward: bool = True,
    strict: bool = False,
    *,
    require_graph: bool = False,
    prefix_cache: bool | int = True,
    trust_code: bool = False,
) -> Iterator[Model]:
    """`patch` for the length of a `with` block, after which the state that it found is put back.

    Blocks may overlap, in one thread or several. The one that began last decides.
    """
    models, options = _checked(
        model,
        prefix_cache,
        fast_forward=fast_forward,
        strict=strict,
        require_graph=require_graph,
        trust_code=trust_code,
    )
    with _lock:
        block = _switches.enter(models, options)
        _apply()
    try:
        for each in models or ():
            start_compiling(each)
        yield model  # type: ignore[misc]
    finally:
        with _lock:
            _switches.leave(block)
            _apply()


def last_run(model: Any) -> Run | None:
    """What the model's last patched `generate()` in this thread used, and why, or else the last in any thread.

    None before the first. It survives `unpatch`.
    """
    models = generators(model)
    for table in (_own_runs(), _runs):
        if runs := [table[each] for each in models if each in table]:
            return max(runs, key=lambda entry: entry[0])[1]
    return None
