"""The memory counters of `torch.accelerator`, for CUDA and for the CPU.

CUDA's counters are read from the allocator. The CPU's come from the ledger, which is started by
`install("cpu")` or by the first call of a counter, and then stays on.
"""

import collections
import contextlib
import functools
import math
import os
from typing import Any

import torch

from torchmem._base.devices import CPU, Device, parse_device
from torchmem._base.errors import UnsupportedError, warn_harmlessly
from torchmem._base.undisturbed import exclusive, uncompiled, undo_on_error
from torchmem._core import counters, cpu_allocator, cuda_allocator, host
from torchmem._hooks.watch import Watch

_POOLED = (
    *("allocation", "segment", "active", "inactive_split"),
    *("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes"),
    "requested_bytes",
)
_METRICS = ("current", "peak", "allocated", "freed")
# In the order of the C core's tm_device_stats.
_KEYS = [
    f"{statistic}.{pool}.{metric}"
    for statistic in _POOLED
    for pool in ("all", "small_pool", "large_pool")
    for metric in _METRICS
]
# The fields that tm_allocator_stats has after those.
_ALLOCATOR_KEYS = (
    *("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc"),
    *("num_device_free", "page_moves", "driver_calls"),
)
_ALLOCATED = _KEYS.index("allocated_bytes.all.current")
_RESERVED = _KEYS.index("reserved_bytes.all.current")
_CPU_CONSTANTS = {
    **{
        f"oversize_{what}.{metric}": 0
        for what in ("allocations", "segments")
        for metric in _METRICS
    },
    **dict.fromkeys(("num_alloc_retries", "num_ooms", "num_sync_all_streams"), 0),
    "max_split_size": -1,
}

_cpu_watch = Watch(existing=True, labels=False)
# An upper bound on any CPU peak from before counting began. None once no warning is needed.
_most_missed_bytes: float | None = None
# Caches the index of each `device` argument that always means one device, which C can read.
_known_devices: dict[Device, int] = {}
_adoption_attempts: collections.Counter[int] = collections.Counter()
_MOST_ADOPTION_ATTEMPTS = 3  # Another thread can change the figures between the two readings.


@functools.cache
def _has_accelerator() -> bool:
    return torch.cuda.device_count() > 0


def _is_cpu(device: Device) -> bool:
    """Raises what torch does for a device that it rejects."""
    if isinstance(device, str) and device != "cpu":  # Skip "cpu": function modes see this call.
        device = torch.device(device)
    if device is None:
        return not _has_accelerator()
    if not isinstance(device, int) and parse_device(device) == CPU:
        return True
    if not _has_accelerator():
        raise RuntimeError(f"there is no accelerator, so no device {device}: use 'cpu' or None")
    return False


def _cuda_index(device: Device) -> int:
    index = parse_device(device)
    return torch.cuda.current_device() if index is None else index


def adopt_cuda(index: int, stats: dict[str, Any]) -> None:
    """Enables the fast C reader for a device, if it reproduces the `stats` that torch returned."""
    if (
        counters.read(index, 0) is None
        and stats.get("requested_bytes.all.peak")
        and _adoption_attempts[index] < _MOST_ADOPTION_ATTEMPTS
        and torch.cuda.get_allocator_backend() in ("native", "torchmem")
    ):
        try:
            counters.adopt(index, [stats.get(key, 0) for key in _KEYS])
        except UnsupportedError:
            _adoption_attempts[index] += 1


@exclusive
def _count_cpu() -> None:
    global _most_missed_bytes
    if not _cpu_watch.held:
        resident, most_resident = host.resident_bytes() or (0, math.inf)
        undo_on_error(_known_devices.clear)
        _cpu_watch.start()
        # If tensors are alive, the program has begun its work and any peak may have been missed.
        # Otherwise a missed peak is at most the memory that the process has given back.
        _most_missed_bytes = (
            math.inf if counters.read(CPU, _ALLOCATED) else most_resident - resident
        )


@exclusive
def count_cpu_from_now() -> None:
    """For `install("cpu")`. If the CPU cannot be observed, the counters say so when asked."""
    global _most_missed_bytes
    with contextlib.suppress(UnsupportedError):
        _count_cpu()
    _most_missed_bytes = None


def _warn_if_started_late(device: Device) -> None:
    global _most_missed_bytes
    if (missed_bytes := _most_missed_bytes) is None or not _is_cpu(device):
        return
    _most_missed_bytes = None
    if (counters.read(CPU, _ALLOCATED + 1) or 0) <= missed_bytes:
        warn_harmlessly(
            "CPU peaks count only from the first call of a torchmem counter, so an earlier one is "
            'missed. Call torchmem.reset_peak_memory_stats("cpu") where they should start.',
            stacklevel=3,
        )


def cpu_allocator_stats() -> dict[str, int]:
    """The counters of our CPU allocator. They leave out tensors from before it was installed."""
    numbers = memoryview(cpu_allocator.counters()).cast("q")
    return dict(zip([*_KEYS, *_ALLOCATOR_KEYS], numbers, strict=True))


@exclusive
def _cpu_stats() -> dict[str, int]:
    _count_cpu()
    stats = dict(zip(_KEYS, counters.read_cpu(), strict=True)) | _CPU_CONSTANTS
    if cpu_allocator.is_installed():
        ours = cpu_allocator_stats()
        # Tensors from before install() belong to the system allocator, which reserves no extra.
        for pool in ("all", "small_pool", "large_pool"):
            current = f"requested_bytes.{pool}.current"
            older = max(0, stats[current] - ours[current])
            for metric in ("current", "peak"):
                key = f"reserved_bytes.{pool}.{metric}"
                ours[key] = max(ours[key] + older, stats[key])
        kept_by_ledger = ("allocation.", "active", "allocated_bytes.", "requested_bytes.")
        return stats | {key: n for key, n in ours.items() if not key.startswith(kept_by_ledger)}
    stats["num_device_alloc"] = stats["segment.all.allocated"]
    stats["num_device_free"] = stats["segment.all.freed"]
    return stats


@uncompiled
def memory_stats(device: Device = None) -> collections.OrderedDict[str, Any]:
    """Returns every statistic, under the keys of `torch.accelerator.memory_stats()`."""
    if not _is_cpu(device):
        stats = torch.accelerator.memory_stats(device)
        if stats and cuda_allocator.is_installed():
            activity = cuda_allocator.activity(_cuda_index(device))
            stats.update((key, value) for key, value in activity.items() if "spill" in key)
            stats = type(stats)(sorted(stats.items()))
        return stats
    stats = collections.OrderedDict(sorted(_cpu_stats().items()))
    _warn_if_started_late(device)
    return stats


def _read_slowly(device: Device, position: int) -> int:
    is_cpu = _is_cpu(device)
    if not is_cpu and torch.cuda.is_initialized() and not isinstance(device, int):
        value = counters.read(_cuda_index(device), position)
        if value is not None and torch.cuda.device_count() > 1 and parse_device(device) is None:
            return value  # Not cached, because the current device can change.
    stats = _cpu_stats() if is_cpu else torch.accelerator.memory_stats(device)
    if is_cpu:
        _known_devices[device] = CPU
    elif stats:
        adopt_cuda(_cuda_index(device), stats)
        if parse_device(device) is not None or torch.cuda.device_count() == 1:
            _known_devices[device] = _cuda_index(device)
    return int(stats.get(_KEYS[position], 0))


def _read(device: Device, position: int) -> int:
    index = _known_devices.get(device)
    if index is None or (index == CPU and position >= _RESERVED and cpu_allocator.is_installed()):
        return _read_slowly(device, position)
    value = counters.read(index, position)
    return _read_slowly(device, position) if value is None else value


@uncompiled
def memory_allocated(device: Device = None) -> int:
    """Returns the bytes that live tensors occupy."""
    return _read(device, _ALLOCATED)


@uncompiled
def max_memory_allocated(device: Device = None) -> int:
    """Returns the highest `memory_allocated()` since the peaks were last reset."""
    peak = _read(device, _ALLOCATED + 1)
    _warn_if_started_late(device)
    return peak


@uncompiled
def memory_reserved(device: Device = None) -> int:
    """Returns the bytes that the allocator holds, in use or cached."""
    return _read(device, _RESERVED)


@uncompiled
def max_memory_reserved(device: Device = None) -> int:
    """Returns the highest `memory_reserved()` since the peaks were last reset."""
    peak = _read(device, _RESERVED + 1)
    _warn_if_started_late(device)
    return peak


@uncompiled
def reset_peak_memory_stats(device: Device = None) -> None:
    """Lowers every peak to its current value."""
    global _most_missed_bytes
    if not _is_cpu(device):
        torch.accelerator.reset_peak_memory_stats(device)
        return
    _count_cpu()
    _most_missed_bytes = None
    counters.reset_cpu_peaks()
    if cpu_allocator.is_installed():
        cpu_allocator.reset_peaks()


@uncompiled
def reset_accumulated_memory_stats(device: Device = None) -> None:
    """Zeroes every `allocated` and `freed` total."""
    if not _is_cpu(device):
        torch.accelerator.reset_accumulated_memory_stats(device)
        return
    _count_cpu()
    counters.reset_cpu_accumulated()
    if cpu_allocator.is_installed():
        cpu_allocator.reset_accumulated()


@uncompiled
def get_memory_info(device: Device = None) -> tuple[int, int]:
    """Returns the device's free and total bytes. For the CPU these respect a container's limit."""
    if _is_cpu(device):
        return host.usable_memory()
    # torch.accelerator has this function only from torch 2.10.
    free, total = getattr(torch.accelerator, "get_memory_info", torch.cuda.mem_get_info)(device)
    return free, total


def gpu_room_bytes(device: str) -> int | None:
    """How far the tensors' peak is from the most that the allocator could hold."""
    if not device.startswith("cuda") or not torch.cuda.is_initialized():
        return None
    index = torch.device(device).index
    try:
        if torch.cuda.is_current_stream_capturing():
            return None
        free, total = torch.cuda.mem_get_info(index)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
        most = min(free + memory_reserved(device), allowed, cuda_allocator.limit(index))
        peak = max_memory_allocated(device)  # It is above the most if it spilled.
        return max(most - (peak if peak < most else memory_allocated(device)), 0)
    except RuntimeError:  # CUDA has failed, or this allocator keeps no statistics.
        return None


@uncompiled
def empty_cache() -> None:
    """Returns unused cached memory to the system, on every device."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if cpu_allocator.is_installed():
        cpu_allocator.empty_cache()


os.register_at_fork(after_in_child=_known_devices.clear)
