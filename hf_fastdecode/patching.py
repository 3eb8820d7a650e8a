"""`patch`, `unpatch`, `patched` and `last_run`: the only code that changes transformers' classes.

`generate()` looks its loops up on the class, so four methods of `GenerationMixin` are wrapped while any model is
patched, and each wrapper steps aside for the other models. Nothing is stored on a model, so its copies and saved files
carry no trace. The tables here are weak, and their values never refer to a model.
"""

import contextlib
import contextvars
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from transformers import GenerationMixin

from . import compat
from .decoding.call import Call, Options, unknown_loop
from .decoding.forward import Shelf
from .decoding.keywords import NEW, Keywords, take_keywords
from .decoding.report import Run
from .ops import checks

Model = TypeVar("Model")
Method = Callable[..., Any]

_lock = threading.RLock()
_everyone: Options | None = None
_models: "weakref.WeakKeyDictionary[Any, Options | None]" = weakref.WeakKeyDictionary()  # None opts out of _everyone
_runs: "weakref.WeakKeyDictionary[Any, tuple[int, Run]]" = weakref.WeakKeyDictionary()
_shelves: "weakref.WeakKeyDictionary[Any, Shelf]" = weakref.WeakKeyDictionary()
_clock = itertools.count()
_installed: dict[str, tuple[Method, Method]] = {}  # name -> (stock, wrapper)
_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("hf_fastdecode_call", default=None)


def _options(model: Any) -> Options | None:
    return _models.get(model, _everyone)


def _shelf(model: Any) -> Shelf:
    with _lock:
        return _shelves.setdefault(model, Shelf())


def _record(call: Call) -> None:
    if call.run is not None:
        _runs[call.model] = (next(_clock), call.run)


@contextlib.contextmanager
def _call_for(model: Any, config: Any) -> Iterator[Call | None]:
    """The call in progress. A few models enter the inner methods without `GenerationMixin.generate`."""
    call, options = _current.get(), _options(model)
    if call is not None and call.model is model:
        yield call
    elif options is None:
        yield None
    else:
        call = Call(model, options, _shelf(model), take_keywords({"generation_config": config}, None)[0])
        try:
            yield call
        finally:
            _record(call)


def _wrap_generate(stock: Method) -> Method:
    names = list(inspect.signature(stock).parameters)[2:]

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = _options(self)
        if options is None:
            return stock(self, *args, **kwargs)
        kwargs = dict(**dict(zip(names, args[1:], strict=False)), **kwargs)
        custom, paged = kwargs.get("custom_generate") is not None, kwargs.get("cache_implementation") == "paged"
        if not compat.has_known_seams():
            # Nothing can be added to such a release's call, so every keyword of this package is refused.
            keywords, kwargs = take_keywords(kwargs, self.generation_config)
            call = Call(self, options, _shelf(self), keywords)
            call.fall_back(unknown_loop(stock), self.device, list(keywords.given()))
        elif custom or paged:
            # Such a loop may have keywords of the same names. Those in a config are this package's, and would be lost.
            configured = take_keywords(
                kwargs if paged else {"generation_config": kwargs.get("generation_config")}, self.generation_config
            )[0]
            call = Call(self, options, _shelf(self), Keywords())
            reason = "`custom_generate` was given" if custom else "continuous batching has a loop of its own"
            call.fall_back(reason, self.device, [name for name in configured.given() if name in NEW])
        else:
            keywords, kwargs = take_keywords(kwargs, self.generation_config)
            call = Call(self, options, _shelf(self), keywords, kwargs.get("assistant_model"))
        token = _current.set(call)
        try:
            return stock(self, *args[:1], **kwargs)
        finally:
            _current.reset(token)
            _record(call)

    return generate


def _wrap_get_processors(stock: Method) -> Method:
    signature = inspect.signature(stock)

    def get_processors(self: Any, *args: Any, **kwargs: Any) -> Any:
        built = stock(self, *args, **kwargs)
        if (_options(self) is None and _current.get() is None) or not compat.has_known_seams():
            return built
        given = signature.bind(self, *args, **kwargs).arguments
        with _call_for(self, given["generation_config"]) as call:
            return built if call is None else call.processors(built, given)

    return get_processors


def _wrap_loop(name: str, stock: Method) -> Method:
    def loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _call_for(self, kwargs.get("generation_config")) as call:
            if call is None or not compat.has_known_seams():
                return stock(self, *args, **kwargs)
            if not compat.is_known_loop(name, stock, kwargs.get("generation_config")):
                call.fall_back(unknown_loop(stock), self.device)
                return stock(self, *args, **kwargs)
            named = dict(zip(list(inspect.signature(stock).parameters)[1:], args, strict=False))
            return call.decode(name, stock, **named, **kwargs)

    return loop


_WRAPPERS: dict[str, Callable[[Method], Method]] = {
    compat.GENERATE: _wrap_generate,
    compat.GET_PROCESSORS: _wrap_get_processors,
    compat.SAMPLE: functools.partial(_wrap_loop, compat.SAMPLE),
    compat.BEAM_SEARCH: functools.partial(_wrap_loop, compat.BEAM_SEARCH),
}


def _apply() -> None:
    """Wraps the methods if any model is patched, and else restores them. Frees the graphs that are no longer wanted."""
    for model in list(_shelves):
        if (options := _options(model)) is None or not options.fast_forward:
            del _shelves[model]
    wanted = _everyone is not None or any(options is not None for options in _models.values())
    for name, wrap in _WRAPPERS.items():
        present = vars(GenerationMixin).get(name)
        if wanted and name not in _installed and present is not None:
            _installed[name] = (present, functools.wraps(present)(wrap(present)))
            setattr(GenerationMixin, name, _installed[name][1])
        # A wrapper that another library has wrapped in turn must stay. It does nothing for an unpatched model.
        elif not wanted and name in _installed and present is _installed[name][1]:
            setattr(GenerationMixin, name, _installed.pop(name)[0])


def _generators(model: Any) -> list[Any]:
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


def patch(model: Model | None = None, fast_forward: bool = True, strict: bool = False) -> Model:
    """Makes `model.generate()` run the fused kernels, and returns the model. With no model, it does so for all.

    Args:
        fast_forward: allows a faster forward, whose logits may round differently from stock's. False keeps their bits.
        strict: raise where a call would fall back to the stock loop.
    """
    global _everyone
    options = Options(checks.flag("fast_forward", fast_forward), checks.flag("strict", strict))
    with _lock:
        if model is None:
            _everyone = options
            _models.clear()
        else:
            _models.update(dict.fromkeys(_generators(model), options))
        _apply()
    return model  # type: ignore[return-value]


def unpatch(model: Any = None) -> None:
    """Gives `model` stock's `generate()` back. With no model, undoes every `patch`."""
    global _everyone
    with _lock:
        if model is None:
            _everyone = None
            _models.clear()
        else:
            _models.update(dict.fromkeys(_generators(model)))
        _apply()


@contextlib.contextmanager
def patched(model: Model | None = None, fast_forward: bool = True, strict: bool = False) -> Iterator[Model]:
    """`patch` for the length of a `with` block, after which the state that it found is put back."""
    global _everyone
    with _lock:
        everyone, before = _everyone, weakref.WeakKeyDictionary(_models)
        patch(model, fast_forward, strict)
        touched = [] if model is None else _generators(model)
    try:
        yield model  # type: ignore[misc]
    finally:
        with _lock:
            if model is None:
                _everyone, touched = everyone, [*_models, *before]
            for each in touched:
                _models.pop(each, None)
                if each in before:
                    _models[each] = before[each]
            _apply()


def last_run(model: Any) -> Run | None:
    """What the model's last patched `generate()` used, and why. None before the first; it survives `unpatch`."""
    runs = [_runs[each] for each in _generators(model) if each in _runs]
    return max(runs, key=lambda entry: entry[0])[1] if runs else None
