"""Forward hooks: where a model has them, and how PyTorch would run them.

A step is *cut* at each hook. A cut is given a module's values, and returns those with which the step goes on.
"""

import enum
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as torch_module

from ..hf import modeling_api
from .wrappers import author

_BEFORE_ALL, _AFTER_ALL = GLOBAL_HOOKS = (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)


class When(enum.Enum):
    BEFORE = enum.auto()  # takes (args, kwargs) for the pre-hooks, and returns the same
    AFTER = enum.auto()  # takes (args, kwargs, output) for the forward hooks, and returns the output
    INSTEAD = enum.auto()  # takes (args, kwargs) for the module's own forward, and returns its output


class Place(NamedTuple):
    module: str  # its name in the model
    when: When


Cut = Callable[[Place, tuple[Any, ...]], Any]


class Sight(enum.IntEnum):
    """How much the hooks on one side of a module are given."""

    NOTHING = 0
    ARGS = 1
    KEYWORDS = 2


class Hooked(NamedTuple):
    before: Sight = Sight.NOTHING
    after: Sight = Sight.NOTHING
    # Whether transformers records the module's output before its hooks do anything. None if that is between two.
    is_recorded_first: bool | None = False

    def covers(self, other: "Hooked") -> bool:
        """Whether the cuts for these hooks also serve the `other` ones."""
        in_order = not other.after or self.is_recorded_first == other.is_recorded_first
        return in_order and self.before >= other.before and self.after >= other.after


def _active(shared: dict[int, Any], own: dict[int, Any], module: nn.Module) -> list[tuple[int, Any]]:
    return [each for each in (*shared.items(), *own.items()) if not modeling_api.is_idle_hook(each[1], module)]


def _takes_keywords(key: int, module: nn.Module) -> bool:
    return key in module._forward_hooks_with_kwargs or key in torch_module._global_forward_hooks_with_kwargs


def runs_after_errors(module: nn.Module) -> bool:
    keys = (module._forward_hooks_always_called, torch_module._global_forward_hooks_always_called)
    return any(key in each for key, _ in _active(_AFTER_ALL, module._forward_hooks, module) for each in keys)


def hooks_on(module: nn.Module) -> Hooked | None:
    before = [key for key, _ in _active(_BEFORE_ALL, module._forward_pre_hooks, module)]
    after = [key for key, _ in _active(_AFTER_ALL, module._forward_hooks, module)]
    if not before and not after:
        return None
    is_active = [key in after for key in (*_AFTER_ALL, *module._forward_hooks)]
    orders = {sum(is_active[:place]) for place, each in enumerate(is_active) if not each}
    return Hooked(
        Sight(bool(before) + any(key in module._forward_pre_hooks_with_kwargs for key in before)),
        Sight(bool(after) + any(_takes_keywords(key, module) for key in after)),
        False if orders <= {len(after)} else True if orders == {0} else None,
    )


def authors(model: nn.Module, hooked: Container[nn.Module]) -> tuple[tuple[str, ...], ...]:
    """The name of each of these modules, with those of its hooks."""
    own = ((name, each) for name, each in model.named_modules() if each in hooked)
    return tuple((name, *map(author, (*x._forward_pre_hooks.values(), *x._forward_hooks.values()))) for name, x in own)


def run_before(module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, Any]:
    for key, hook in (*_BEFORE_ALL.items(), *module._forward_pre_hooks.items()):
        if key not in module._forward_pre_hooks_with_kwargs:
            result = hook(module, args)
            args = args if result is None else result if isinstance(result, tuple) else (result,)
        elif (result := hook(module, args, kwargs)) is not None:
            if not isinstance(result, tuple) or len(result) != 2:
                raise RuntimeError(
                    f"A forward pre-hook with keywords must return None or (args, kwargs), not {result}."
                )
            args, kwargs = result
    return args, kwargs


def run_after(module: nn.Module, args: Any, kwargs: Any, output: Any, *, with_idle: bool = False) -> Any:
    for key, hook in (*_AFTER_ALL.items(), *module._forward_hooks.items()):
        if with_idle or not modeling_api.is_idle_hook(hook, module):
            result = hook(module, args, kwargs, output) if _takes_keywords(key, module) else hook(module, args, output)
            output = output if result is None else result
    return output


def run(module: nn.Module, when: When, values: tuple[Any, ...]) -> Any:
    """What a cut stands for."""
    if when is When.INSTEAD:
        return module.forward(*values[0], **values[1])
    return run_before(module, *values) if when is When.BEFORE else run_after(module, *values)


def unchanged(place: Place, values: tuple[Any, ...]) -> Any:
    """A cut whose hooks do nothing."""
    return values if place.when is When.BEFORE else values[2]


def enter(name: str, hooked: Hooked, cut: Cut, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments that a module's forward gets."""
    if not hooked.before:
        return args, kwargs
    args, keywords = cut(Place(name, When.BEFORE), (args, kwargs if hooked.before is Sight.KEYWORDS else {}))
    return args, keywords if hooked.before is Sight.KEYWORDS else kwargs


def leave(copy: nn.Module, name: str, hooked: Hooked, cut: Cut, args: Any, kwargs: Any, output: Any) -> Any:
    """The output that its caller gets. The only hooks on the `copy` are transformers' own, which record outputs."""
    recorders = list(copy._forward_hooks.values())

    def record(output: Any) -> None:
        for hook in recorders:
            hook(copy, args, output)

    if hooked.is_recorded_first:
        record(output)
    if hooked.after:
        output = cut(Place(name, When.AFTER), (args, kwargs if hooked.after is Sight.KEYWORDS else {}, output))
    if not hooked.is_recorded_first:
        record(output)
    return output
