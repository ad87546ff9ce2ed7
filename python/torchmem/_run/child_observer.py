"""Observes a child of the job, and reports to the job's first process. It prints nothing."""

import contextlib
import dataclasses
import json
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from torchmem._base.devices import device_name
from torchmem._base.launch import rank_metadata
from torchmem._core import accounting
from torchmem._core.ledger import Gauge
from torchmem._leaks.monitor import GrowthMonitor
from torchmem._leaks.watched import WatchedRecording
from torchmem._trace import report
from torchmem._trace.host import ChildReport
from torchmem._trace.oom import at_exit
from torchmem._trace.oom import report as oom_report
from torchmem._trace.recording import record
from torchmem._trace.verdict import SECONDS, Growth

if TYPE_CHECKING:
    from torchmem._trace.trace import Trace

WORKERS = "DataLoader workers"
_WINDOW_BYTES = 4 << 20
_MOST_FILES = 64
_MOST_NUMBERED = 8  # Later processes share a row.
_URGENCY = {"steady": 1, "unknown": 2, "grows": 3}
_FAILED = 1 << 62


def _is_loader_worker() -> bool:
    """Other libraries' loaders set torch's mark too. Torch 2.14 clears it before its workers exit,
    so those are also recognised by the function that they run."""
    name = "torch.utils.data._utils.worker"
    if getattr(sys.modules.get(name), "_worker_info", None) is not None:
        return True
    module = sys.modules.get("multiprocessing.process")
    target = getattr(module.current_process(), "_target", None) if module else None
    return getattr(target, "__module__", None) == name


class ChildObserver:
    """A child keeps a small window of events. One that takes steps also saves it, under -o."""

    def __init__(self, options: dict[str, Any], name: str) -> None:
        self._options, self._first_name = options, name
        self._gauge = Gauge()
        self._watching = contextlib.ExitStack()
        self._watched: WatchedRecording | None = None
        self._trace: Trace | None = None
        self._growth = Growth(SECONDS, 0, 0, is_judged=False)
        self._file: str | None = None
        self._has_asked_for_file = False

    def start(self) -> None:
        """For a child that has just imported torch."""
        if self._options["allocator"]:
            from torchmem._allocator import install

            install(spill=self._options["spill"])
        recording = record(
            flight_recorder=self._options["flight_recorder"], ops=not self._options["no_ops"]
        )
        recording._complain = lambda _: None
        recording._keeps_arguments = self._options["keep_arguments"]
        recording._stay_small(writes_everything=False, window_bytes=_WINDOW_BYTES)
        self._watched = WatchedRecording(recording, self._on_verdict)
        self._trace = self._watching.enter_context(self._watched)

    def start_after_fork(self, *, has_clock: bool) -> None:
        """The ledger goes on. A recording would search the heap, and so copy its pages."""
        self._watching.enter_context(
            GrowthMonitor(self._on_verdict, is_forked=True, has_clock=has_clock)
        )

    def _name(self) -> str:
        if _is_loader_worker():
            return WORKERS
        if (rank := rank_metadata().get("rank")) not in (None, self._options["rank"]):
            return f"rank {rank}"
        process = getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)
        name = getattr(process, "_name", "MainProcess")
        if name == "MainProcess" or type(name) is not str:
            return self._first_name
        stem, number = re.fullmatch(r"(?s)(.*?)(?:-([0-9]{1,9})[0-9:]*)?", name).groups()  # type: ignore[union-attr]
        return stem if "PoolWorker" in stem or int(number or 0) > _MOST_NUMBERED else name

    def _claim_file(self) -> str | None:
        """The first name that no process of this run has taken."""
        directory, stem = self._options["children"], re.sub(r"[^\w.-]+", "", self._name())[:64]
        os.makedirs(directory, exist_ok=True)
        fresh = {
            entry.name
            for entry in os.scandir(directory)
            if entry.stat().st_mtime >= self._options["started"]
        }
        names = (f"{stem}{f'.{number}' * (number > 1)}.tmem" for number in range(1, _MOST_FILES))
        name = next((name for name in names if name not in fresh), None)
        return os.path.join(directory, name) if name and len(fresh) < _MOST_FILES else None

    def _on_verdict(self, growth: Growth) -> None:
        self._growth = growth
        takes_steps = growth.unit != SECONDS and not _is_loader_worker()
        if (
            takes_steps
            and self._watched
            and self._options["children"]
            and not self._has_asked_for_file
        ):
            self._has_asked_for_file = True
            with contextlib.suppress(OSError, RuntimeError):
                if path := self._claim_file():
                    self._watched.recording._log.stream_to(path, _WINDOW_BYTES, False)
                    self._file = path
        self.publish()

    def publish(self, findings: list[str] | None = None, *, has_failed: bool = False) -> None:
        peaks = {device_name(index): size for index, size in self._gauge.peaks().items()}
        growth, name = self._growth, self._name()
        urgency = (
            _URGENCY[growth.verdict] + growth.is_judged + sum(one.bytes for one in growth.sites)
        )
        for count in (5, 1):  # of sites, until the report fits
            sites = [
                dataclasses.replace(one, holders=one.holders[:1]) for one in growth.sites[:count]
            ]
            told = dataclasses.replace(growth, sites=sites, doubts=growth.doubts[:3]).to_dict()
            content = ChildReport(
                told, {} if name == WORKERS else peaks, findings or [], self._file
            )
            if accounting.publish(
                name.encode(errors="replace").replace(b"\0", b""),
                _FAILED * has_failed + urgency,
                json.dumps(content._asdict()).encode(),
            ):
                return

    def finish(self, ending: BaseException | None = None) -> None:
        self._watching.__exit__(type(ending) if ending else None, ending, None)
        at_exit.forget()
        if self._trace is None or _is_loader_worker():
            return
        failure, findings = self._trace.out_of_memory, []
        has_failed = failure is not None and (failure.fatal or bool(getattr(ending, "code", None)))
        if failure is not None and has_failed:
            findings.append(oom_report.finding(dataclasses.replace(failure, fatal=True)))
        elif self._growth.unit != SECONDS:
            findings.append(report.finding(self._trace.peak(self._trace._reported_devices()[0][0])))
        if (host := self._trace.host) is not None:
            findings += [gpu.finding() for gpu in host.gpus]
        self.publish(findings, has_failed=has_failed)
