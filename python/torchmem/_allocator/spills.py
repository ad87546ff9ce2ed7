"""The Python side of spilling: whether the driver can, the warning, and when pages may return."""

import functools
import os
import subprocess
import sys
import threading
from types import FrameType

from torchmem import _core
from torchmem._base.errors import UnsupportedError, warn_harmlessly
from torchmem._base.undisturbed import uninterrupted
from torchmem._core import cuda_allocator, host
from torchmem._core.interpreter import call_alone

_TRIAL = """
import importlib.util as util, sys
core = util.module_from_spec(spec := util.spec_from_file_location("torchmem._core", sys.argv[1]))
spec.loader.exec_module(core)
print(core.cuda_allocator.try_host_page() or "")
"""
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# Functions in which a thread blocks without being in an op.
_WAITS = {
    ("threading.py", "wait"),
    ("threading.py", "join"),
    ("threading.py", "_wait_for_tstate_lock"),
    ("selectors.py", "select"),
    ("socket.py", "accept"),
    ("socket.py", "readinto"),
    ("ssl.py", "read"),
    ("concurrent/futures/thread.py", "_worker"),
    ("multiprocessing/connection.py", "_recv"),
    ("multiprocessing/pool.py", "_handle_tasks"),
    ("multiprocessing/synchronize.py", "__enter__"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_recv_msg"),
    ("torch/_inductor/compile_worker/timer.py", "check"),
}
_NATIVE_WORKERS = b"pt_thread_pool"  # These run TorchScript's forks and RPCs.


@functools.cache
def check_driver() -> None:
    """Another process tries the driver, since starting it here would break a later fork."""
    command = [sys.executable, "-I", "-S", "-c", _TRIAL, _core.__file__]
    trial = subprocess.run(command, capture_output=True, text=True, check=False)
    if problem := trial.stdout.strip():
        raise UnsupportedError(
            f"this NVIDIA driver cannot give a GPU host memory ({problem}). Spilling needs one "
            "for CUDA 12.2 or later, on Linux itself"
        )


def warn() -> None:
    """The C core calls this once, on the main thread."""
    warn_harmlessly(
        "a GPU is full, so some tensors are in host memory, and steps that use them are slower",
        stacklevel=2,
    )


def _is_waiting(frame: FrameType) -> bool:
    file = frame.f_code.co_filename.removeprefix(_STANDARD_LIBRARY + os.sep)
    file = file.rpartition("-packages/")[2]
    return (file, frame.f_code.co_name) in _WAITS


@uninterrupted
def _bring_back_if_alone() -> None:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    if all(map(_is_waiting, frames.values())):
        cuda_allocator.bring_back()


def bring_back() -> None:
    """The C core calls this on the main thread, when tensors have outlived a spike on the host.

    Their pages may move only while no thread can launch a kernel. A Python thread that is waiting
    needs the GIL before it can, and we keep that. Autograd's threads run only during a backward
    pass, whose caller is not waiting in that sense.
    """
    import torch

    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    is_in_backward = torch._C._current_graph_task_id() != -1
    if has_gil and not is_in_backward and _NATIVE_WORKERS not in host.thread_names():
        call_alone(_bring_back_if_alone)
