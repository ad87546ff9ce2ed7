"""The latest state of a whole job: its ranks, and the children that keep traces of their own."""

import glob
from pathlib import Path
from typing import Any

from torchmem._base.launch import EARLIER, file_name
from torchmem._job.files import traces_in
from torchmem._live.sources import FileSource, Source
from torchmem._trace import job_growth
from torchmem._trace.verdict import Growth


def trace_paths(path: Path) -> list[Path]:
    """The path may be a trace, a directory of traces, or the `-o` of a job that has ranks."""
    if path.is_file():
        return [path]
    pattern = file_name(glob.escape(str(path)), "", "*")
    found = traces_in(path) if path.is_dir() else sorted(map(Path, glob.glob(pattern)))
    return [each for each in found if EARLIER not in each.name]


class LiveJob:
    def __init__(self, subject: Path | Source) -> None:
        self._path = subject if isinstance(subject, Path) else None
        self.title = str(subject) if isinstance(subject, Path) else "The recording"
        self.roots: list[Source] = [] if isinstance(subject, Path) else [subject]
        self.children: list[Source] = []
        self._followed: set[Path] = set()

    def _follow(self, path: Path, name: str, sources: list[Source]) -> None:
        if path not in self._followed:
            sources.append(FileSource(path, name))
            self._followed.add(path)

    def _discover(self) -> None:
        for path in trace_paths(self._path) if self._path is not None else ():
            self._follow(path, "main" if path == self._path else path.stem, self.roots)
        for root in self.roots:
            if not isinstance(root, FileSource) or root.data is None:
                continue
            # The job's own record names its children, so files of an earlier run are left out.
            folder = Path(f"{root.path}.children")
            for group in host.processes if (host := root.data.job[0]) else ():
                if group.file and (path := folder / Path(group.file).name).is_file():
                    self._follow(path, group.name, self.children)

    def refresh(self) -> None:
        self._discover()
        for source in (*self.roots, *self.children):
            source.refresh()

    @property
    def is_running(self) -> bool | None:
        """None until that is known."""
        states = {source.is_running for source in self.roots}
        return True if True in states else None if None in states or not states else False

    @property
    def growth(self) -> Growth | None:
        verdicts = [
            (source.name, growth)
            for source in self.roots
            if source.data is not None and (growth := source.data.job[1]) is not None
        ]
        if len(verdicts) < 2:
            return verdicts[0][1] if verdicts else None
        none = Growth(verdicts[0][1].unit, 0, 0, is_judged=all(g.is_judged for _, g in verdicts))
        return job_growth.joined(none, verdicts)

    @property
    def first_to_fill(self) -> tuple[float, str] | None:
        """In how many seconds memory runs out at the present rate, and where."""
        waits = []
        for host, growth in (source.data.job for source in self.roots if source.data is not None):
            if host is not None and host.seconds_to_limit:
                waits.append((host.seconds_to_limit, "the host"))
            on_gpus = job_growth.seconds_to_gpu_limits(growth) if growth is not None else {}
            waits += [(wait, device) for device, wait in on_gpus.items()]
        return min(waits, default=None)

    def processes(self) -> list[dict[str, Any]]:
        """Resident memory. Only `torchmem run` and the callbacks measure it."""
        rows = []
        for source in self.roots:
            host = source.data.job[0] if source.data is not None else None
            peaks = {group.name: group.peak_bytes for group in host.processes} if host else {}
            if host is not None:
                points = zip(*host.parts_over_time.values(), strict=True)
                peaks[""] = max([sum(host.parts.values()), *map(sum, points)])
            for name, size in source.host_bytes.items():
                peak = max(size, peaks.get(name, 0))
                rows.append({"process": name or source.name, "bytes": size, "peak_bytes": peak})
        return rows

    def devices(self, sources: list[Source]) -> list[dict[str, Any]]:
        return [
            {
                "process": source.name,
                "device": d.device,
                "bytes": d.bytes,
                "peak_bytes": d.peak_bytes,
            }
            for source in sources
            for d in source.devices
        ]

    def to_dict(self) -> dict[str, Any]:
        growth, first = self.growth, self.first_to_fill
        return {
            "running": bool(self.is_running),
            "devices": self.devices(self.roots),
            "children": self.devices(self.children),
            "processes": self.processes(),
            "growth": growth and growth.to_dict(),
            "seconds_to_limit": first and first[0],
        }
