"""The only code that changes transformers' classes.

`generate()` looks its loops up on the class, so some methods of `GenerationMixin` and of other classes are wrapped
while any model is patched, and each wrapper steps aside for the other models.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from . import registry
from .generation.alignment import warp
from .generation.call import Call, Options, unknown_loop
from .generation.head_start import start_compiling
from .generation.keywords import NEW
from .generation.own_loop import OwnLoop
from .generation.report import logger
from .generation.stop_strings import with_built_criterion
from .hf import loops, shortcuts
from .kernels.ahead import one_call
from .model import images
from .model.copies import with_changes
from .model.formats.keeping import leave_to_stock
from .model.patched.rebinding import with_global

Method = Callable[..., Any]

_holders: set[object] = set()  # of the wrappers: a call in progress needs them to its end, whoever unpatches meanwhile
_keywords_beside = WeakIdKeyDictionary()  # by a config: this package's keywords, for a loop that is entered directly
_installed: dict[str, tuple[Method, Method]] = {}  # name -> (stock, wrapper)
_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("hf_fastdecode_call", default=None)
_interceptor: contextvars.ContextVar[Callable[[Any, Options | None], Call] | None] = contextvars.ContextVar(
    "hf_fastdecode_interceptor", default=None
)


@contextlib.contextmanager
def _holding_the_wrappers() -> Iterator[None]:
    holder = object()
    try:
        with registry.lock:
            _holders.add(holder)
            if not registry.switches:  # Otherwise the wrappers are in place, and must stay.
                update()
        yield
    finally:
        with registry.lock:
            _holders.discard(holder)
            if not registry.switches:
                update()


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
    options, make_call = registry.options_of(model), _interceptor.get()
    if make_call is not None:
        yield make_call(model, options)
    elif options is None:
        yield None
    else:
        with _holding_the_wrappers(), one_call():
            if not registry.has_run(model):  # It may have moved to the GPU since `patch`, or be one of all models.
                start_compiling(model)
            call = Call(model, options, registry.graph_cache_of(model), _current.get())
            try:
                yield call
            finally:
                if call.run is not None:
                    registry.note_run(model, call.run)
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
            call.intake.take({"generation_config": config, **_keywords_for(config)}, None)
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
        is_ours = registry.options_of(self) is not None or _interceptor.get() is not None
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
        return (stock if registry.options_of(self) is None else with_global(stock, loops.WARP, warp))(
            self, *args, **kwargs
        )

    return align


def _wrap_misplaced_settings(stock: Method) -> Method:
    return lambda config: stock(config) if _current.get() is None else shortcuts.generation_settings(config, stock)


def _wrap_encode_media(stock: Method) -> Method:
    def encode(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = (options := registry.options_of(self)) is not None and options.fast_forward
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
        registry.fit_prefix_cache(self)
        return result

    return train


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


def update() -> None:
    """Wraps the methods if any model is patched, and else restores them. Frees the graphs that are no longer wanted."""
    registry.free_unwanted_caches()
    wanted = bool(registry.switches or _holders)
    for name, wrap in _WRAPPERS.items():
        owner = loops.owner_of(name)
        present = vars(owner).get(name)
        if wanted and name not in _installed and present is not None:
            _installed[name] = (present, functools.wraps(present)(wrap(present)))
            setattr(owner, name, _installed[name][1])
        # A wrapper that another library has wrapped in turn must stay. It does nothing for an unpatched model.
        elif not wanted and name in _installed and present is _installed[name][1]:
            setattr(owner, name, _installed.pop(name)[0])
