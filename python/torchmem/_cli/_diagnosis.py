"""What `torchmem doctor` finds. Unlike the checks that precede a recording, it starts CUDA."""

import contextlib
import dataclasses
import json
import platform
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchmem
from torchmem._base.errors import TorchmemWarning, UnsupportedError
from torchmem._core import counters, tensors
from torchmem._document import Displayed
from torchmem._document import blocks as doc
from torchmem._hooks import autograd, checks, values
from torchmem._hooks.watch import Watch, find_block, live_blocks, next_serial
from torchmem._predict.replay import replay

_PURPOSES = {
    "cpu": "sees CPU allocations",
    "tensors": "finds the tensors that exist already",
    "frozen": "finds them after gc.freeze() too",
    "storages": "sees tensors over mapped, NumPy, shared and pinned memory",
    "meta": "sees tensors on the meta device, and fake ones",
    "ops": "sees ops and links backward to forward",
    "nodes": "sees backward, for ops=False",
    "frames": "reads Python stacks",
    "modules": "sees module calls and optimizer steps",
    "values": "reads the inputs and outputs of ops, for tensors=True",
    "autograd": "follows hooks and saved tensors, to name who holds memory",
    "heap": "samples allocations outside tensors",
    "host": "measures the process and its children",
    "children": "follows Python children",
    "cpu-allocator": "serves CPU tensors after install()",
    "cuda": "sees CUDA allocations",
    "workspace": "tells cuBLAS workspaces from tensors",
    "requests": "sees streams, pools and unrounded sizes, for replays",
    "counters": "reads CUDA's counters quickly",
    "failures": "explains CUDA's out-of-memory errors",
    "driver": "itemises what the driver charges the process",
    "cuda-allocator": "serves CUDA tensors after install()",
    "lending": "lets that allocator share memory between streams",
}

_INSTALL = """
import sys, torch, torchmem
device = sys.argv[1]
torchmem.install(device)
before = torchmem.memory_reserved(device)
assert torch.ones(1 << 22, device=device).sum().item() == 1 << 22, "a known sum was wrong"
assert torchmem.max_memory_reserved(device) > before, "a known allocation was not served"
"""

_LEND = """
import torch, torchmem
torchmem.install("cuda")
for _ in range(2):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(1 << 24, device="cuda")
        torch.empty(1, device="cuda")
assert torchmem.max_memory_reserved("cuda") < 1 << 27, "an idle stream kept its memory"
"""

_JOB = """
import subprocess, sys, torch
torch.ones(8, device=sys.argv[1])
subprocess.run([sys.executable, "-c", "pass"])
"""


@dataclasses.dataclass(frozen=True)
class Trial:
    seam: str
    status: str  # "ok", "failed" or "skipped"
    detail: str


@dataclasses.dataclass(frozen=True)
class Diagnosis(Displayed):
    torchmem_version: str
    torch_version: str
    python_version: str
    gpu: str | None
    seams: list[Trial]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _document(self) -> doc.Document:
        failed = [trial.seam for trial in self.seams if trial.status == "failed"]
        verdict = f"These seams fail: {', '.join(failed)}" if failed else "Every seam tried works"
        summary = (
            f"{verdict} (torchmem {self.torchmem_version}, torch {self.torch_version}, "
            f"Python {self.python_version}, {self.gpu or 'no GPU'})."
        )
        rows = [dataclasses.astuple(trial) for trial in self.seams]
        return doc.Document([doc.Finding(summary), doc.Table(["Seam", "Status", ""], rows, "lll")])


def _try_allocator(device: str, program: str = _INSTALL) -> str | None:
    """Runs in a subprocess, because install() cannot be undone."""
    result = subprocess.run([sys.executable, "-c", program, device], capture_output=True, text=True)
    if result.returncode == 0:
        return None
    return (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]


def _try_heap() -> str | None:
    with Watch(stacks=False) as watch:
        watch.hold("heap")
    return None


def _run_job(device: str) -> dict[str, Any]:
    """The host's part of the report on a small job, which is empty if there is none."""
    with tempfile.TemporaryDirectory() as directory:
        script = Path(directory, "job.py")
        script.write_text(_JOB)
        command = [sys.executable, "-m", "torchmem", "run", "--json", str(script), device]
        result = subprocess.run(command, capture_output=True, text=True)
    return dict(json.loads(result.stdout or "{}").get("host", {}))


def _job_trials(has_gpu: bool) -> list[Trial]:
    host = _run_job("cuda" if has_gpu else "cpu")
    names = [group["name"] for group in host.get("processes", [])]
    is_itemised = any(gpu["parts"]["context"] for gpu in host.get("gpus", []))
    return [
        _trial(
            "host", lambda: None if host.get("peak_bytes") else "a job's memory was not measured"
        ),
        _trial("children", lambda: None if "python -c" in names else "a child was not followed"),
        _trial("driver", lambda: None if is_itemised else "the driver's allocations were not seen")
        if has_gpu
        else Trial("driver", "skipped", "no GPU"),
    ]


def _try_cuda() -> str | None:
    with Watch(stacks=False):
        before = torch.cuda.memory_allocated()
        tensor = torch.empty(1031, device="cuda")
        block = find_block(tensor.device.index, tensor.data_ptr())
        if block is None or block.size != torch.cuda.memory_allocated() - before:
            return checks.cuda_blind_spot() or "a known allocation was not seen"
    return None


def _try_workspace() -> str | None:
    with Watch(stacks=False), torch.cuda.stream(torch.cuda.Stream()):
        first = next_serial()
        torch.ones(8, 8, device="cuda").mm(torch.ones(8, 8, device="cuda"))
        is_tagged = all(block.category == "workspace" for block in live_blocks(since=first))
    return None if is_tagged else "workspaces will count as the output of the first matrix product"


def _try_requests() -> str | None:
    with torchmem.record(stacks=False) as trace:
        torch.empty(1031, dtype=torch.uint8, device="cuda")
    new_bytes = replay(trace, device="cuda").peak_requested - trace.peak("cuda").start_bytes
    return None if new_bytes == 1031 else "replays will use rounded sizes, and may lack pools"


def _try_counters() -> str | None:
    torch.empty(1, device="cuda")
    torchmem.memory_allocated(0)
    return "torch's slower counters are used instead" if counters.read(0, 0) is None else None


def _try_failures() -> str | None:
    with torchmem.record(stacks=False) as trace, contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(1 << 50, dtype=torch.uint8, device="cuda")
    return None if trace.out_of_memory else "a request that failed was not seen"


def _trial(seam: str, attempt: Callable[[], str | None]) -> Trial:
    try:
        problem = attempt()
    except (UnsupportedError, RuntimeError) as error:
        problem = str(error)
    return Trial(seam, "ok", _PURPOSES[seam]) if problem is None else Trial(seam, "failed", problem)


def diagnose() -> Diagnosis:
    problems = checks.problems()
    trials = [
        Trial(seam, "failed" if seam in problems else "ok", problems.get(seam, _PURPOSES[seam]))
        for seam in ("cpu", "tensors", "storages", "meta", "ops", "nodes", "frames", "modules")
    ]
    trials.insert(2, _trial("frozen", tensors.frozen_problem))
    trials.append(_trial("values", values.problem))
    trials.append(_trial("autograd", autograd.problem))
    trials.append(_trial("heap", _try_heap))
    trials.append(_trial("cpu-allocator", lambda: _try_allocator("cpu")))
    has_gpu = torch.cuda.is_available()
    trials += _job_trials(has_gpu)
    on_gpu: dict[str, Callable[[], str | None]] = {
        "cuda": _try_cuda,
        "workspace": _try_workspace,
        "requests": _try_requests,
        "counters": _try_counters,
        "failures": _try_failures,
        "cuda-allocator": lambda: _try_allocator("cuda"),
        "lending": lambda: _try_allocator("cuda", _LEND),
    }
    with warnings.catch_warnings(action="ignore", category=TorchmemWarning):
        for seam, attempt in on_gpu.items():
            trials.append(_trial(seam, attempt) if has_gpu else Trial(seam, "skipped", "no GPU"))
    return Diagnosis(
        torchmem.__version__,
        str(torch.__version__),
        platform.python_version(),
        torch.cuda.get_device_name() if has_gpu else None,
        trials,
    )
