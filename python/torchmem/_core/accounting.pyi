from typing import TypeAlias

from torchmem._core.trace import Trace

# Name, processes, those still running, peak bytes, bytes copied on write, and a report.
_Group: TypeAlias = tuple[str, int, int, int, int, bytes]
_Point: TypeAlias = list[int]  # milliseconds, each part, each group
# Device, tensor bytes, unexplained bytes, whether NVML confirmed it, and each owner's bytes.
_Gpu: TypeAlias = tuple[int, int, int, bool, list[tuple[str, int]]]

def start_sampler(measures: bool, /) -> None: ...
def freeze_sampler() -> bool:
    """Ends the measurements but keeps them for a later log. Returns whether a child reported."""

def watch_driver() -> None: ...
def note_gpu_failure(device: int, reserved_bytes: int, /) -> None: ...
def create_reports() -> int: ...
def join_reports(number: int, first_process: int, /) -> bool: ...
def publish(name: bytes, urgency: int, report: bytes, /) -> bool:
    """False if the report is too large."""

def follow_children(python: bytes, starter: bytes, options: bytes, /) -> None: ...
def cover_new_libraries() -> None: ...
def history(
    trace: Trace, /
) -> tuple[int, int, int, bool, list[_Group], _Point, list[_Point], list[_Gpu], list[_Gpu]] | None:
    """The fields of tm_job_history, in csrc/accounting/history.h."""

def growth(trace: Trace, /) -> bytes: ...
