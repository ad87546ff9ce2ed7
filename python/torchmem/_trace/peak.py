"""What was alive on a device at its highest point."""

import dataclasses
from functools import cached_property
from typing import Any

from torchmem._base.devices import device_name
from torchmem._base.errors import FileFormatError, TorchmemError
from torchmem._base.sizes import format_size
from torchmem._core.replay import Replay
from torchmem._document import Displayed
from torchmem._document import blocks as doc
from torchmem._trace import report
from torchmem._trace.data import DeviceSummary, TraceData
from torchmem._trace.groups import GROUPINGS, IN_JSON, Groups, data_tables
from torchmem._trace.idle import IdleMemory, describe_block
from torchmem._trace.lists import LazyRows, allocation_list
from torchmem._trace.moment import Moment
from torchmem._trace.remedies.advice import Remedy, priced_remedies
from torchmem._trace.remedies.plans import Traits
from torchmem._trace.rows import Allocation, OpName


class Peak(Displayed):
    """The first moment at which a device held the most.

    `bytes` is all that was alive, and `start_bytes` all that was alive when recording began.
    `op`, `module`, `line` and `phase` describe the allocation that reached it, and are None if
    nothing rose above the start. `label` is the `record_function` around that allocation.
    """

    def __init__(self, data: TraceData, device: DeviceSummary) -> None:
        self._data, self._summary = data, device
        self._moment = Moment(data, data.core.moment(device.device, device.peak_event))
        facts = self._moment.core.facts()
        self.bytes, reserved_bytes, self.count, self.time, cause, self.label = facts
        self.time += data.dropped_seconds
        self.device = device_name(device.device)
        self.start_bytes = device.start_bytes
        self.end_bytes = device.end_bytes
        # If the spill's own events were dropped, what the device had no room for still shows it.
        overflow = self.bytes - reserved_bytes if reserved_bytes else 0
        self.max_spilled_bytes = max(device.peak_spilled_bytes, overflow)
        self.reserved_bytes = reserved_bytes or self.bytes
        self.max_reserved_bytes = max(device.peak_reserved_bytes, self.reserved_bytes)
        self._cause = None if cause is None else Allocation(data, cause)
        self.op: OpName | None = self._cause.op if self._cause else None
        self.module = self._cause.module if self._cause else None
        self.line = self._cause.line if self._cause else None
        self.phase = self._cause.phase if self._cause else None

    @property
    def allocations(self) -> LazyRows[Allocation]:
        """What was alive, largest first."""
        return allocation_list(
            self.count, lambda i: Allocation(self._data, self._moment.core.allocation(i))
        )

    @cached_property
    def idle(self) -> IdleMemory:
        """The tensors that were idle at the peak, or never read again. Needs `tensors=True`."""
        return IdleMemory(self._data, self._summary)

    @cached_property
    def _priced(self) -> tuple[list[Remedy], Traits] | None:
        """None if no module ran, or the trace lacks the step that reached the peak."""
        if not any(module.ran for module in self._data.modules.values()):
            return None
        try:
            return priced_remedies(self)
        except FileFormatError:
            raise
        except TorchmemError:
            return None

    @cached_property
    def _reserved_by_ours(self) -> int | None:
        """None if the trace holds only a part of the job, or more than a replay takes."""
        if self._data.earlier or self._data.was_stopped:
            return None
        try:
            (engine := Replay(self._summary.device, None)).feed(self._data.core)
        except FileFormatError:
            return None
        return engine.result()["peak_reserved"]

    @property
    def remedies(self) -> list[Remedy]:
        """The changes that would lower this peak, each priced alone, the largest saving first."""
        return list(self._priced[0]) if self._priced else []

    def _tensor_details(self) -> dict[str, Any]:
        if not self._data.has_details:
            return {}
        blocks = [describe_block(block) for block in self.allocations]
        return {"tensors": blocks, "idle": self.idle.to_dict()}

    def by(self, grouping: str) -> Groups:
        """Groups what was alive, largest first.

        The groupings are "category", "module", "class", "line", "stack", "op", "dtype",
        "label", "purpose" and "kind".
        """
        return self._moment.by(grouping)

    def to_dict(self) -> dict[str, Any]:
        fields = (
            *("device", "bytes", "start_bytes", "end_bytes", "reserved_bytes"),
            *("max_reserved_bytes", "max_spilled_bytes", "count", "time"),
            *("op", "module", "line", "phase", "label"),
        )
        groups = {
            f"by_{grouping}": [dataclasses.asdict(group) for group in self.by(grouping)]
            for grouping in IN_JSON
        }
        groups["remedies"] = [dataclasses.asdict(remedy) for remedy in self.remedies]
        return {field: getattr(self, field) for field in fields} | groups | self._tensor_details()

    def _document(self) -> doc.Document:
        tables = {"allocations": self.allocations._table, **data_tables(self, GROUPINGS)}
        return doc.Document(report.peak_blocks(self), tables)

    def __repr__(self) -> str:
        return f"<Peak of {format_size(self.bytes)} on {self.device}>"
