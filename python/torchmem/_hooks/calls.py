"""Hooks the Python functions that run module calls and optimizer steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from torchmem._core import calls

_original_wrapper: Any = None


def _wrap_and_hook(step: Callable[..., Any]) -> Any:
    calls.hook_step(step)
    return _original_wrapper.__func__(step)


def _hook_steps(optimizer_type: type) -> None:
    # Python 3.11 inlines direct calls, which bypasses our hook on the function's C entry point. So
    # we hook the real step, which torch's wrapper calls with *args: that is never inlined.
    step = vars(optimizer_type).get("step")
    if getattr(step, "hooked", False):
        calls.hook_step(getattr(step, "__wrapped__", None))
    subclass: type
    for subclass in type.__subclasses__(optimizer_type):
        _hook_steps(subclass)


def attach() -> None:
    global _original_wrapper
    functions = vars(Module)
    outer, inner = functions.get("_wrapped_call_impl"), functions.get("_call_impl")
    calls.attach(Module, Optimizer, partial, attach, outer, inner)
    _hook_steps(Optimizer)
    # Torch wraps a class's step when the class is first instantiated, which may happen later.
    wrapper = vars(Optimizer).get("profile_hook_step")
    if isinstance(wrapper, staticmethod) and wrapper.__func__ is not _wrap_and_hook:
        _original_wrapper = wrapper
        Optimizer.profile_hook_step = staticmethod(_wrap_and_hook)  # type: ignore[method-assign,assignment]


def detach() -> None:
    if getattr(Optimizer, "profile_hook_step", None) is _wrap_and_hook:
        Optimizer.profile_hook_step = _original_wrapper  # type: ignore[method-assign]
    calls.detach()
