from collections.abc import Callable
from typing import Any, TypeAlias

_Listener: TypeAlias = Callable[[str, Any], object]

def attach(
    module_type: type,
    optimizer_type: type,
    partial_type: type,
    plain_function: object,
    outer: object,
    inner: object,
    /,
) -> None: ...
def detach() -> None: ...
def hook_step(function: object, /) -> None: ...
def add(model_or_optimizer: object, /) -> None: ...
def search_heap() -> None: ...
def set_step_listener(listener: _Listener | None, /) -> _Listener | None:
    """It gets "module", "optimizer" or "clock", and the call's arguments. Returns the old one."""

def set_clock(on: bool, /) -> None: ...
