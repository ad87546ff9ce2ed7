"""A C trace, with the tables and names that its views share."""

import collections
import dataclasses
from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple

from torchmem._base.devices import CPU, META, Device, device_name, parse_device
from torchmem._base.errors import FileFormatError, UnsupportedError
from torchmem._base.frames import Frame, is_the_users
from torchmem._base.records import parse_record
from torchmem._base.tensor_info import Details
from torchmem._core import accounting, event_tree, failures, tables
from torchmem._core import trace as core
from torchmem._trace import job_growth
from torchmem._trace.arguments import hide_arguments
from torchmem._trace.host import Host, read_host
from torchmem._trace.verdict import Growth

METADATA = "META"
NO_MODULE = "(no module)"
_FAR_LARGER = 100


class DeviceSummary(NamedTuple):
    device: int
    start_bytes: int
    peak_bytes: int
    end_bytes: int
    peak_reserved_bytes: int
    peak_event: int
    allocation_count: int
    largest_activation_bytes: int = 0
    peak_spilled_bytes: int = 0  # in the events that the trace still holds


class ModuleRow(NamedTuple):
    number: int
    path: str
    type: str
    root_type: str
    root_number: int
    root_was_passed: bool
    ran: bool

    @property
    def root(self) -> tuple[str, int, bool]:
        return self.root_type, self.root_number, self.root_was_passed


class AllocationRow(NamedTuple):
    position: int
    serial: int
    address: int
    size: int
    device: int
    op: str | None
    op_index: int | None
    module: int
    phase: str
    category: str
    stack: int
    label: str | None
    thread: int
    is_existing: bool
    kind: str
    dtype: int  # torch's number plus 1, or 0


class ScopeRow(NamedTuple):
    kind: str
    name: str
    overload: str
    module: int
    phase: str
    stack: int
    thread: int
    sequence: int
    is_outermost: bool
    parent: int | None
    begin_time: float
    end_time: float | None
    begin_bytes: int
    peak_bytes: int
    end_bytes: int
    end_active_bytes: int
    end_reserved_bytes: int


def _module_keys(modules: list[ModuleRow]) -> dict[int, str]:
    """Keys are named_modules() paths. If a later model's paths clash, they get a class prefix."""
    trees = collections.defaultdict(list)
    for module in modules:
        trees[module.root].append(module)
    keys, taken, labels = {0: NO_MODULE}, set[str](), collections.Counter[str]()
    for tree in sorted(
        trees.values(),
        key=lambda tree: (
            not tree[0].root_was_passed,
            not any(module.ran for module in tree),
            0 if tree[0].root_was_passed else -len(tree),
            tree[0].root_number,
        ),
    ):
        is_main = len(keys) == 1
        labels[tree[0].root_type] += 1
        count = labels[tree[0].root_type]
        label = tree[0].root_type + (f"#{count}" if count > 1 else "")
        clashes = any(module.path in taken for module in tree if module.path)
        for module in tree:
            if not module.path:
                keys[module.number] = "" if is_main else label
            else:
                keys[module.number] = f"{label}.{module.path}" if clashes else module.path
        taken.update(keys[module.number] for module in tree)
    return keys


def _read_metadata(trace: core.Trace) -> dict[str, Any]:
    """Later records override earlier ones."""
    metadata: dict[str, Any] = {}
    for record in trace.attachments(METADATA):
        metadata |= parse_record(record)
    notes = metadata.setdefault("notes", [])
    if not isinstance(notes, list) or not all(isinstance(note, str) for note in notes):
        raise FileFormatError("the file is damaged: its notes are not text")
    return hide_arguments(metadata)


def _is_subject(meta: DeviceSummary, real: Collection[DeviceSummary]) -> bool:
    """Whether the meta device is worth a report.

    Loaders build models there only to fill them, and older tensors there may belong to anything.
    """
    real_bytes = max((each.peak_bytes - each.start_bytes for each in real), default=0)
    added_bytes = meta.peak_bytes - meta.start_bytes
    ran_there = added_bytes > 0 and meta.largest_activation_bytes > 0
    return ran_there or added_bytes > _FAR_LARGER * real_bytes


class TraceData:
    def __init__(self, trace: core.Trace) -> None:
        self.core = trace
        facts = trace.facts()
        self.state, self.event_count = facts[:2]
        self.op_count, self.allocation_count, self.duration = facts[3:]
        self.metadata = _read_metadata(trace)
        if self.state == "complete":  # A saved copy of an incomplete trace has its real state here.
            self.state = str(self.metadata.get("state", self.state))
        self.devices = {row[0]: DeviceSummary(*row) for row in trace.devices()}
        self._meta = self.devices.pop(META, DeviceSummary(META, 0, 0, 0, 0, 0, 0))
        self.modules = {row[0]: ModuleRow(*row) for row in trace.modules()}
        self.module_keys = _module_keys(list(self.modules.values()))
        # `earlier` has each device's peak before the kept events. If `dropped` is set too (counts
        # of ops and allocations), peaks cover the whole run. If not, this is a flight recorder's
        # window.
        self.dropped, self.earlier = trace.dropped(), failures.earlier(trace)
        self.is_window = bool(self.earlier) and not self.dropped
        self.dropped_seconds = self.earlier[0][0] if self.earlier and self.dropped else 0.0
        # The default is the current CUDA device if it held memory, else the fullest, else the CPU.
        self.default_device = max(
            (index for index in self.devices if index != CPU),
            key=lambda i: (i == self.metadata.get("current_device"), self.devices[i].peak_bytes),
            default=CPU,
        )
        if _is_subject(self._meta, self.devices.values()):
            # A real run's activations tell it from the scalars that any op puts on the CPU.
            real_bytes = max((d.largest_activation_bytes for d in self.devices.values()), default=0)
            if _FAR_LARGER * real_bytes <= self._meta.largest_activation_bytes:
                self.default_device = META
            self.devices[META] = self._meta

    def device(self, device: Device) -> DeviceSummary:
        if str(device) == "meta" or (device is None and self.default_device == META):
            if not self.metadata.get("sees_meta"):
                raise UnsupportedError(
                    "this recording did not observe the meta device, which needs stacks=True "
                    "and ops=True. "
                    "See `torchmem doctor`."
                )
            return self._meta
        index = parse_device(device)
        if index is None and device is None:
            index = self.default_device
        elif index is None:
            index = 0 if self.default_device in (CPU, META) else self.default_device
        if blind_spot := self.metadata.get("cpu_blind_spot" if index == CPU else "cuda_blind_spot"):
            raise UnsupportedError(str(blind_spot))
        if index not in self.devices and index != CPU and not self.metadata.get("cuda_version"):
            raise ValueError(f"this trace has no {device_name(index)}: its torch had no CUDA")
        return self.devices.get(index, DeviceSummary(index, 0, 0, 0, 0, 0, 0))

    def resident_part_of(self, mapped_bytes: int) -> int | None:
        """How much of the mapped memory at the CPU's peak became resident.

        The recording measured that at its end, for the peak of the whole run. So it is None if the
        program was killed, or if a peak with this many mapped bytes is not the one it measured.
        """
        match self.metadata.get("mapped_at_peak"):
            case [int(mapped), int(resident)] if 0 <= resident <= mapped == mapped_bytes:
                return resident
        return None

    def module_key(self, number: int) -> str | None:
        return self.module_keys[number] if number else None

    @cached_property
    def job(self) -> tuple[Host | None, Growth | None]:
        """What the trace knows beyond this process's tensors. The verdict covers every process."""
        host, saved = read_host(self.core), accounting.growth(self.core)
        if not saved:
            return host, None
        growth = job_growth.of_job(Growth.from_dict(parse_record(saved)), host)
        if host is not None:
            host = dataclasses.replace(
                host, seconds_to_limit=job_growth.seconds_to_limit(growth, host)
            )
        return host, growth

    @cached_property
    def scopes(self) -> tables.Scopes:
        return tables.Scopes(self.core, self.default_device)

    @cached_property
    def allocations(self) -> tables.Allocations:
        return tables.Allocations(self.core)

    @cached_property
    def tree(self) -> event_tree.Tree:
        return event_tree.Tree(self.core)

    @cached_property
    def tree_roots(self) -> list[int]:
        return self.tree.children(None)

    @property
    def was_stopped(self) -> bool:
        return self.state != "complete" or any(map(self.metadata.get, ("error", "signal")))

    @property
    def has_details(self) -> bool:
        return "tensor_dtypes" in self.metadata

    @cached_property
    def details(self) -> Details:
        if not self.has_details:
            raise ValueError(
                "this trace has no tensor details: record it with tensors=True, or with "
                "`torchmem run --tensors`"
            )
        return Details(self.core, self.metadata["tensor_dtypes"])

    def dtype_name(self, number: int) -> str | None:
        names = self.metadata.get("dtypes")
        return str(names.get(str(number - 1), "")) or None if isinstance(names, dict) else None

    @cached_property
    def compiled_lines(self) -> dict[str, Frame]:
        """The source of each line of generated code that is on a stack."""
        sources = {}
        saved = self.metadata.get("compiled_lines")
        for generated, source in saved.items() if isinstance(saved, dict) else ():
            match source:
                case [str(file), int(line), str(function)]:
                    sources[generated] = Frame(file, line, function)
        return sources

    def frames(self, stack: int) -> tuple[Frame, ...]:
        """A frame of generated code is replaced by its source."""
        frames = (Frame(*frame) for frame in self.core.frames(stack, False))
        sources = self.compiled_lines
        return tuple((sources.get(str(one), one) for one in frames) if sources else frames)

    def running_line(self, stack: int) -> str | None:
        """Like `line`, but a compiled region counts as the line that called it."""
        return next((str(Frame(*frame)) for frame in self.core.frames(stack, True)), None)

    def compiled_source(self, stack: int) -> Frame | None:
        frames = self.core.frames(stack, False) if self.compiled_lines else ()
        return next(filter(None, (self.compiled_lines.get(f"{f}:{n}") for f, n, _ in frames)), None)

    def line(self, stack: int) -> str | None:
        source = self.compiled_source(stack)
        return str(source) if source and is_the_users(source) else self.running_line(stack)
