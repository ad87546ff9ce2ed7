"""Records failed CUDA requests through torch's out-of-memory observer, on both allocators."""

import contextlib
import time
from typing import NamedTuple

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from torchmem._base.errors import warn_harmlessly
from torchmem._core import accounting, failures
from torchmem._trace.oom.figures import Figures, Flag

_observed_backends: set[str] = set()


class _Budget:
    """Limits the slow segment survey to 1% of the time, in case errors are caught in a loop."""

    def __init__(self) -> None:
        self._spare_seconds = self._most_seconds = 0.05
        self._updated = time.monotonic()

    def allows(self) -> bool:
        now = time.monotonic()
        earned = (now - self._updated) / 100
        self._spare_seconds = min(self._most_seconds, self._spare_seconds + earned)
        self._updated = now
        return self._spare_seconds > 0

    def charge(self) -> None:
        self._spare_seconds -= time.monotonic() - self._updated


class _Survey(NamedTuple):
    pool_idle: int | None = None
    largest_free: int | None = None  # outside private pools
    releasable: int = 0  # bytes in empty segments outside private pools
    is_expandable: bool = False


_budget = _Budget()
# The last survey of each device, with the allocated and reserved bytes at that time.
_last_survey: dict[int, tuple[tuple[int, int], _Survey]] = {}


def _survey_segments(device: int) -> _Survey:
    try:
        segments = torch.cuda.memory_snapshot(include_traces=False)
    except TypeError:  # Before torch 2.11.
        segments = torch.cuda.memory_snapshot()
    segments = [segment for segment in segments if segment["device"] == device]
    pool_idle = largest_free = releasable = 0
    for segment in segments:
        idle = segment["total_size"] - segment["active_size"]
        if any(segment["segment_pool_id"]):
            pool_idle += idle
            continue
        if segment["active_size"] == 0:
            releasable += idle
        if idle > largest_free:
            holes = (block["size"] for block in segment["blocks"] if block["state"] == "inactive")
            largest_free = max(largest_free, max(holes, default=0))
    is_expandable = any(segment["is_expandable"] for segment in segments)
    return _Survey(pool_idle, largest_free, releasable, is_expandable)


def _survey(device: int, levels: tuple[int, int]) -> _Survey:
    if device in _last_survey and _last_survey[device][0] == levels:
        return _last_survey[device][1]
    survey = _Survey()
    if _budget.allows():
        with contextlib.suppress(RuntimeError):
            survey = _survey_segments(device)
            _last_survey[device] = levels, survey
        _budget.charge()
    return survey


def _describe(device: int, requested: int, allowed: int, free: int) -> tuple[int, Figures]:
    """Runs on the failing thread, once the allocator has released its lock. Allocates no tensor."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, active, reserved = (
        stats[f"{name}_bytes"]["all"]["current"] for name in ("allocated", "active", "reserved")
    )
    accounting.note_gpu_failure(device, reserved)
    survey = _survey(device, (allocated, reserved))
    flags = Flag.EXPANDABLE_SEGMENTS if survey.is_expandable else Flag(0)
    if torch.cuda.get_allocator_backend() == "torchmem":
        flags = Flag.OUR_ALLOCATOR
    # Both allocators release empty segments before they give up, unless use_mem_pool forbids it.
    if torch.cuda.is_current_stream_capturing() or survey.releasable >= requested:
        flags |= Flag.CAPTURING
    total = torch.cuda.get_device_properties(device).total_memory
    limit = allowed if allowed < total else None
    pending = max(0, active - allocated)
    return flags, Figures(
        requested,
        total,
        free,
        limit,
        allocated,
        reserved,
        pending,
        survey.pool_idle,
        survey.largest_free,
    )


def _attach() -> None:
    backend = torch.cuda.get_allocator_backend()
    if backend in ("native", "torchmem") and backend not in _observed_backends:
        _observed_backends.add(backend)
        observer = failures.observer(_describe, set_eval_frame)
        try:
            torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]
        except (RuntimeError, AttributeError) as error:  # Raising would stop CUDA from starting.
            message = f"torchmem cannot explain CUDA's out-of-memory errors: {error}"
            warn_harmlessly(f"{message}. See `torchmem doctor`.", stacklevel=1)


def observe_failures() -> None:
    """Attaches the observer without starting CUDA. It stays for good, idle between recordings."""
    if torch.cuda.is_initialized():
        _attach()
    elif torch.version.cuda is not None and "deferred" not in _observed_backends:
        _observed_backends.add("deferred")
        torch.cuda._lazy_call(_attach)
