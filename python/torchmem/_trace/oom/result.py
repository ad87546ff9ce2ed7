"""What is known about one failed request."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from torchmem._base.devices import parse_device
from torchmem._base.errors import TorchmemError
from torchmem._base.frames import Frame
from torchmem._base.sizes import format_size
from torchmem._core.replay import Replay
from torchmem._document import Displayed
from torchmem._document import blocks as doc
from torchmem._trace.gpu_use import GpuUse
from torchmem._trace.groups import Alive, Group, data_tables
from torchmem._trace.oom import report
from torchmem._trace.oom.figures import Cause, Diagnosis, Figures, Flag


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OutOfMemory(Displayed):
    """A request that failed, and the state of its device before anything was unwound.

    `fatal` is True if the error ended the recording, False if the program caught it and went on,
    and None where the source does not say.
    """

    device: str
    fatal: bool | None
    failure_count: int | None  # of all the requests that failed; None for a snapshot
    time: float | None = None
    op: str | None = None
    module: str | None = None
    phase: str | None = None
    line: str | None
    stack: tuple[Frame, ...]
    notes: tuple[str, ...] = ()
    process_use: GpuUse | None = None  # what the driver charged the process, item by item
    groupings: Sequence[str]  # the groupings that `by` accepts
    _figures: Figures
    _flags: Flag
    _find_alive: Callable[[], Alive]
    _feed: Callable[[Replay], None]  # feeds a replay the events before the failure
    _is_partial: bool  # some of those events are missing
    _message: str = ""

    @cached_property
    def _alive(self) -> Alive:
        return self._find_alive()

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        is_stated = self._figures.allocated is not None
        return Diagnosis(self._figures, self._flags, 0 if is_stated else self.alive_bytes)

    @property
    def requested_bytes(self) -> int:
        """As in torch's message: on CUDA, rounded up to what the allocator had to obtain."""
        return self._figures.requested

    @property
    def alive_bytes(self) -> int:
        return self._alive.bytes

    @property
    def cause(self) -> Cause:
        return self._diagnosis.cause

    @property
    def breakdown(self) -> dict[str, int]:
        """The device's bytes by use. "outside" and "free" are there only where they are known."""
        return dict(self._diagnosis.breakdown)

    @property
    def limit_bytes(self) -> int | None:
        return self._figures.limit

    @property
    def missing_bytes(self) -> int | None:
        """By how much the live tensors and the request exceed what the allocator could have."""
        return self._diagnosis.missing

    @cached_property
    def replayed_reserved_bytes(self) -> int | None:
        """What torchmem's allocator would have reserved up to and including this request.

        None unless the cause is fragmentation in another allocator, and the history is complete.
        """
        if self.cause != "fragmentation" or Flag.OUR_ALLOCATOR in self._flags or self._is_partial:
            return None
        capacity = self._diagnosis.capacity or 0
        try:
            result = self._replay(None)
            # Some files do not show the streams or the pools that were holding memory.
            unseen = (self._figures.pending or 0) * (result["streams"] == 1)
            unseen += (self._figures.pool_idle or 0) * (result["pools"] == 0)
            if result["peak_reserved"] + unseen > capacity:  # A limit makes it pack more tightly.
                tight = self._replay(max(0, capacity - unseen))
                result = result if tight["failed_requests"] else tight
        except TorchmemError:  # The history is too large to replay.
            return None
        return None if result["failed_requests"] else result["peak_reserved"] + unseen

    def _replay(self, limit_bytes: int | None) -> dict[str, int]:
        engine = Replay(parse_device(self.device) or 0, limit_bytes)
        self._feed(engine)
        engine.feed_request(self.requested_bytes)
        return engine.result()

    def by(self, grouping: str) -> list[Group]:
        """Groups what was alive, as `Peak.by` does."""
        if grouping not in self.groupings:
            choices = ", ".join(map(repr, self.groupings))
            raise ValueError(f"this can be grouped by {choices}, not by {grouping!r}")
        return self._alive.by(grouping)

    def to_dict(self) -> dict[str, Any]:
        fields = (
            *("device", "fatal", "cause", "requested_bytes", "alive_bytes", "missing_bytes"),
            *("limit_bytes", "replayed_reserved_bytes", "breakdown", "failure_count", "time"),
            *("op", "module", "phase", "line"),
        )
        return {
            "kind": "out_of_memory",
            **{field: getattr(self, field) for field in fields},
            "largest_free_block_bytes": self._figures.largest_free,
            "stack": [frame._asdict() for frame in self.stack],
            "advice": list(report.advice(self)),
            "notes": list(self.notes),
            **({"process_use": self.process_use.to_dict()} if self.process_use else {}),
            **{
                f"by_{grouping}": [dataclasses.asdict(group) for group in self.by(grouping)]
                for grouping in self.groupings
            },
        }

    def _document(self) -> doc.Document:
        tables = {"breakdown": lambda: doc.Table(("use", "bytes"), self.breakdown.items())}
        return doc.Document(
            report.post_mortem(self), tables | data_tables(self._alive, self.groupings)
        )

    def __repr__(self) -> str:
        request = format_size(self.requested_bytes)
        return f"<OutOfMemory: {request} on {self.device}, cause {self.cause}>"
