"""A recording of the whole job: it also samples the host and the heap, and judges growth."""

import contextlib
import dataclasses
import json
from collections.abc import Callable

from torchmem._hooks.counters import gpu_room_bytes
from torchmem._leaks.monitor import GrowthMonitor
from torchmem._trace.recording import Recording
from torchmem._trace.trace import Trace
from torchmem._trace.verdict import Growth

running: list["WatchedRecording"] = []  # the oldest first


class WatchedRecording:
    """Used like the recording that it wraps. The trace gets the verdict as the job runs."""

    def __init__(
        self, recording: Recording, on_verdict: Callable[[Growth], None] = lambda _: None
    ) -> None:
        self.recording, self._on_verdict = recording, on_verdict
        self.monitor = GrowthMonitor(self._keep)
        self._monitoring = contextlib.ExitStack()
        self.growth_bytes_per_step: int | float = 0  # by the latest verdict

    def _keep(self, growth: Growth) -> None:
        rooms = {each: gpu_room_bytes(each) for each in {site.device for site in growth.sites}}
        sites = [dataclasses.replace(site, room_bytes=rooms[site.device]) for site in growth.sites]
        growth = dataclasses.replace(growth, sites=sites)
        self.recording._log.set_growth(json.dumps(growth.to_dict()).encode())
        self.growth_bytes_per_step = growth.bytes_per_step
        self._on_verdict(growth)

    def __enter__(self) -> Trace:
        self.recording._covers_job = True
        trace = self.recording.__enter__()
        self._monitoring.enter_context(self.monitor)
        running.append(self)
        self._monitoring.callback(running.remove, self)
        return trace

    def stop_monitoring(self) -> None:
        self._monitoring.close()

    def __exit__(
        self, kind: object = None, error: BaseException | None = None, traceback: object = None
    ) -> None:
        try:
            self.stop_monitoring()
        finally:
            self.recording.__exit__(kind, error, traceback)
