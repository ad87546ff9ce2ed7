"""A job's memory as a flat dict, for loggers."""

import functools

from torchmem._base.devices import device_name
from torchmem._base.undisturbed import exclusive, uncompiled
from torchmem._core import host
from torchmem._core.ledger import Gauge
from torchmem._document.timeline import CATEGORIES
from torchmem._leaks import watched
from torchmem._trace.recording import record

_WINDOW = "1 MiB"  # Nobody reads these events, but the verdict on growth needs a recording.
_gauge: Gauge | None = None


@functools.cache
def _keys(device: int) -> tuple[str, ...]:
    """These suit Prometheus, TensorBoard, W&B and MLflow alike."""
    names = ("bytes", "reserved_bytes", "peak_bytes", *(f"peak_{c}_bytes" for c in CATEGORIES))
    return tuple(f"{device_name(device).replace(':', '')}_{name}" for name in names)


def read(gauge: Gauge, recording: watched.WatchedRecording) -> dict[str, int | float]:
    found: dict[str, int | float] = {}
    for device, live, reserved, peak in gauge.take_categories():
        found.update(zip(_keys(device), (live, reserved or live, sum(peak), *peak), strict=True))
    if (resident := host.resident_bytes()) is not None:
        found["host_resident_bytes"] = resident[0]
    found["growth_bytes_per_step"] = recording.growth_bytes_per_step
    return found


@exclusive
def _start() -> tuple[Gauge, watched.WatchedRecording]:
    global _gauge
    if not watched.running:
        watched.WatchedRecording(record(flight_recorder=_WINDOW)).__enter__()
        _gauge = None  # An earlier one missed what happened while nothing was recording.
    _gauge = _gauge or Gauge(by_category=True)
    return _gauge, watched.running[0]


@uncompiled
def figures() -> dict[str, int | float]:
    """Returns each device's bytes, its peak since the last call by category, and the growth.

    The first call starts observing, unless `torchmem run` or a callback already does.
    """
    gauge, running = _gauge, watched.running[:1]
    return read(gauge, running[0]) if gauge and running else read(*_start())
