"""See what fills PyTorch's memory and who holds it, and swap in an allocator that wastes little.

Importing this package loads no other module: each name is imported on first use.

This marker keeps pytest from warning when the package was imported before it: PYTEST_DONT_REWRITE
"""

import sys as _sys

__version__ = "0.2.0"

TYPE_CHECKING = False  # Type checkers treat this name as True. Defining it avoids importing typing.
if TYPE_CHECKING:
    from torchmem._allocator import install as install
    from torchmem._base.errors import FileFormatError as FileFormatError
    from torchmem._base.errors import TorchmemError as TorchmemError
    from torchmem._base.errors import TorchmemWarning as TorchmemWarning
    from torchmem._base.errors import UnsupportedError as UnsupportedError
    from torchmem._document.page import save_html as save_html
    from torchmem._hooks.counters import empty_cache as empty_cache
    from torchmem._hooks.counters import get_memory_info as get_memory_info
    from torchmem._hooks.counters import max_memory_allocated as max_memory_allocated
    from torchmem._hooks.counters import max_memory_reserved as max_memory_reserved
    from torchmem._hooks.counters import memory_allocated as memory_allocated
    from torchmem._hooks.counters import memory_reserved as memory_reserved
    from torchmem._hooks.counters import memory_stats as memory_stats
    from torchmem._hooks.counters import (
        reset_accumulated_memory_stats as reset_accumulated_memory_stats,
    )
    from torchmem._hooks.counters import reset_peak_memory_stats as reset_peak_memory_stats
    from torchmem._io.diff import diff as diff
    from torchmem._io.exports import export as export
    from torchmem._io.load import load as load
    from torchmem._job.job import Job as Job
    from torchmem._leaks.alive import Holders as Holders
    from torchmem._leaks.alive import LiveMemory as LiveMemory
    from torchmem._leaks.alive import live as live
    from torchmem._leaks.alive import why_alive as why_alive
    from torchmem._leaks.block import LeakCheck as LeakCheck
    from torchmem._leaks.block import LeakError as LeakError
    from torchmem._leaks.block import assert_no_leaks as assert_no_leaks
    from torchmem._leaks.find import LeakReport as LeakReport
    from torchmem._leaks.find import find_leaks as find_leaks
    from torchmem._live.figures import figures as figures
    from torchmem._live.for_lightning import LightningCallback as LightningCallback
    from torchmem._live.for_transformers import TrainerCallback as TrainerCallback
    from torchmem._live.watch import watch as watch
    from torchmem._notebook import load_ipython_extension as load_ipython_extension
    from torchmem._notebook import unload_ipython_extension as unload_ipython_extension
    from torchmem._predict.sizes import predict as predict
    from torchmem._probe.attribution import MemoryAttributionOptions as MemoryAttributionOptions
    from torchmem._probe.comparison import MemorySnapshotComparison as MemorySnapshotComparison
    from torchmem._probe.comparison import compare_points as compare_points
    from torchmem._probe.comparison import compare_snapshots as compare_snapshots
    from torchmem._probe.errors import MemoryBundleError as MemoryBundleError
    from torchmem._probe.errors import MemoryDebugError as MemoryDebugError
    from torchmem._probe.errors import MemoryHistoryBoundaryError as MemoryHistoryBoundaryError
    from torchmem._probe.errors import MemoryHistoryDisabledError as MemoryHistoryDisabledError
    from torchmem._probe.errors import MemoryHistoryError as MemoryHistoryError
    from torchmem._probe.errors import MemoryHistoryTruncatedError as MemoryHistoryTruncatedError
    from torchmem._probe.errors import MemoryOwnershipError as MemoryOwnershipError
    from torchmem._probe.errors import MemoryReconciliationError as MemoryReconciliationError
    from torchmem._probe.groups import MemoryRunGroup as MemoryRunGroup
    from torchmem._probe.groups import compare_run_group_phases as compare_run_group_phases
    from torchmem._probe.lifetimes import MemoryLifetimeOptions as MemoryLifetimeOptions
    from torchmem._probe.lifetimes import MemoryLifetimeSelection as MemoryLifetimeSelection
    from torchmem._probe.phases import compare_phases as compare_phases
    from torchmem._probe.probe import MemoryProbe as MemoryProbe
    from torchmem._probe.recorder import MemoryRecorder as MemoryRecorder
    from torchmem._probe.report import MemoryDisplayOptions as MemoryDisplayOptions
    from torchmem._probe.run import MemoryRange as MemoryRange
    from torchmem._probe.run import MemoryRun as MemoryRun
    from torchmem._probe.snapshot import MemoryPoint as MemoryPoint
    from torchmem._probe.snapshot import MemoryProbeSnapshot as MemoryProbeSnapshot
    from torchmem._probe.stats import DeviceMemorySample as DeviceMemorySample
    from torchmem._probe.stats import MemoryLifecycleDelta as MemoryLifecycleDelta
    from torchmem._probe.stats import MemoryObservationKey as MemoryObservationKey
    from torchmem._probe.stats import MemoryPoolKey as MemoryPoolKey
    from torchmem._probe.stats import MemoryStats as MemoryStats
    from torchmem._probe.stats import MemoryStatsDelta as MemoryStatsDelta
    from torchmem._trace.oom.result import OutOfMemory as OutOfMemory
    from torchmem._trace.recording import record as record
    from torchmem._trace.trace import Trace as Trace
    from torchmem._tracker.tracker import MemoryTracker as MemoryTracker

_NAMES_BY_MODULE = {
    "_allocator": ("install",),
    "_base.errors": ("FileFormatError", "TorchmemError", "TorchmemWarning", "UnsupportedError"),
    "_leaks.alive": ("Holders", "LiveMemory", "live", "why_alive"),
    "_leaks.block": ("LeakCheck", "LeakError", "assert_no_leaks"),
    "_leaks.find": ("LeakReport", "find_leaks"),
    "_hooks.counters": (
        "empty_cache",
        "get_memory_info",
        "max_memory_allocated",
        "max_memory_reserved",
        "memory_allocated",
        "memory_reserved",
        "memory_stats",
        "reset_accumulated_memory_stats",
        "reset_peak_memory_stats",
    ),
    "_io.diff": ("diff",),
    "_io.load": ("load",),
    "_trace.oom.result": ("OutOfMemory",),
    "_live.figures": ("figures",),
    "_live.watch": ("watch",),
    "_notebook": ("load_ipython_extension", "unload_ipython_extension"),
    "_predict.sizes": ("predict",),
    "_probe.attribution": ("MemoryAttributionOptions",),
    "_probe.comparison": ("MemorySnapshotComparison", "compare_points", "compare_snapshots"),
    "_probe.errors": (
        "MemoryBundleError",
        "MemoryDebugError",
        "MemoryHistoryBoundaryError",
        "MemoryHistoryDisabledError",
        "MemoryHistoryError",
        "MemoryHistoryTruncatedError",
        "MemoryOwnershipError",
        "MemoryReconciliationError",
    ),
    "_probe.groups": ("MemoryRunGroup", "compare_run_group_phases"),
    "_probe.lifetimes": ("MemoryLifetimeOptions", "MemoryLifetimeSelection"),
    "_probe.phases": ("compare_phases",),
    "_probe.probe": ("MemoryProbe",),
    "_probe.recorder": ("MemoryRecorder",),
    "_probe.report": ("MemoryDisplayOptions",),
    "_probe.run": ("MemoryRange", "MemoryRun"),
    "_probe.snapshot": ("MemoryPoint", "MemoryProbeSnapshot"),
    "_probe.stats": (
        "DeviceMemorySample",
        "MemoryLifecycleDelta",
        "MemoryObservationKey",
        "MemoryPoolKey",
        "MemoryStats",
        "MemoryStatsDelta",
    ),
    "_job.job": ("Job",),
    "_trace.recording": ("record",),
    "_trace.trace": ("Trace",),
    "_tracker.tracker": ("MemoryTracker",),
    "_io.exports": ("export",),
    "_document.page": ("save_html",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted(_MODULE_BY_NAME)

# These import a framework that may be missing, so `import *` and `dir()` leave them out.
_MODULE_BY_NAME["LightningCallback"] = "_live.for_lightning"
_MODULE_BY_NAME["TrainerCallback"] = "_live.for_transformers"


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # A type checker must still reject a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'torchmem' has no attribute {name!r}")
        load = __import__
        # Defer signal handlers and finalizers during the import: if they called torchmem, they
        # would find a half-imported module. Not if torch or a framework must be imported too, which
        # is too slow to defer Ctrl-C for.
        if "torch" in _sys.modules and name in __all__:
            from torchmem._base.undisturbed import uninterrupted

            load = uninterrupted(load)
        value = getattr(load(f"torchmem.{_MODULE_BY_NAME[name]}", fromlist=[name]), name)
        globals()[name] = value
        return value
