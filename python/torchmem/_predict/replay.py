"""What torchmem's allocator would reserve for a recorded job."""

import contextlib
import lzma
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from io import BufferedReader
from typing import Any, NamedTuple

from torchmem._base.devices import CPU, META, Device, device_name, parse_device
from torchmem._base.errors import FileFormatError
from torchmem._base.pickles import GZIP_MAGIC, naming, unzipping
from torchmem._base.progress import show_position, showing
from torchmem._base.sizes import format_size, parse_size
from torchmem._core.replay import Replay
from torchmem._document import Displayed
from torchmem._document import blocks as doc
from torchmem._io.load import load
from torchmem._probe.snapshot import MemoryProbeSnapshot
from torchmem._trace.trace import Trace
from torchmem._trace.views import timeline_of

# Traces shrink 15 to 100 times under xz, and bombs over 5,000 times.
MAX_XZ_RATIO = 1000
_XZ_ALLOWANCE_BYTES = 16 << 20
_XZ_MEMORY_BYTES = 128 << 20  # enough for `xz -9`
_XZ_MAGIC = b"\xfd7zXZ\x00"
_GZIP_WINDOW_BITS = 31  # This has zlib expect gzip's header.
_PIECE_BYTES = 1 << 18
# An allocator's own rounding leaves up to about this much unused.
_USUAL_CACHE_BYTES = 32 << 20
_TEXT_START = re.compile(rb"(\xef\xbb\xbf)?\s*(#|[af][ \t])")
_FAILURE_LEFT_OUT = (
    "A request ran out of memory in the recorded run, and is not replayed: see `torchmem report`."
)


class _Bounds(NamedTuple):
    limit_bytes: int | None
    spill_bytes: int


@dataclass(frozen=True, kw_only=True)
class ReplayResult(Displayed):
    """Sizes are bytes. None stands for what the source does not say."""

    device: str | None
    other_devices: tuple[str, ...] = ()
    events: int
    streams: int
    pools: int  # private ones
    peak_requested: int
    peak_reserved: int
    peak_spilled: int
    recorded_peak_reserved: int | None  # by the allocator that ran the job
    page_moves: int
    driver_calls: int
    last_driver_event: int
    limit: int | None
    failed_requests: int
    is_partial: bool = False  # the source holds only a part of the job
    omissions: tuple[str, ...] = ()  # what the replay leaves out, in sentences
    lacks_events: bool = False  # if so, the peak may be too high or too low

    @property
    def efficiency(self) -> float | None:
        """Peak requested over peak reserved bytes, if the device served every request."""
        if self.failed_requests or self.peak_spilled or not self.peak_reserved:
            return None
        return self.peak_requested / self.peak_reserved

    def to_dict(self) -> dict[str, Any]:
        lists = {"other_devices": list(self.other_devices), "omissions": list(self.omissions)}
        return asdict(self) | lists | {"efficiency": self.efficiency}

    def _document(self) -> doc.Document:
        sizes = {
            "Peak requested": self.peak_requested,
            "Peak reserved": self.peak_reserved,
            "Peak spilled": self.peak_spilled or None,
            "Peak reserved when recorded": None if self.is_partial else self.recorded_peak_reserved,
        }
        counts = {
            "Allocations and frees": self.events,
            "Page moves": self.page_moves,
            "Driver calls": self.driver_calls,
        }
        rows = [(name, format_size(size)) for name, size in sizes.items() if size is not None]
        rows += [(name, f"{count:,}") for name, count in counts.items()]
        evidence = doc.Table(("Replay", self.device or ""), rows, "lr")
        return doc.Document([doc.Finding(self._finding()), evidence, *map(doc.Note, self._notes())])

    @property
    def _saved_bytes(self) -> int:
        """0 for a partial replay, which may miss the peak that the recorded run reserved for."""
        if self.is_partial or self.recorded_peak_reserved is None:
            return 0
        return self.recorded_peak_reserved - self.peak_reserved

    def _finding(self) -> str:
        requested = format_size(self.peak_requested)
        if self.lacks_events:
            return "The history lacks events, so this replay shows little of what the job needs."
        if self.failed_requests and self.limit is not None:
            return (
                f"The job would not fit in {format_size(self.limit)} with torchmem's allocator: it "
                f"asks for {requested} at its peak, and {self.failed_requests:,} of its requests "
                "would fail."
            )
        if self.peak_spilled:
            job = "The part of the job that was recorded" if self.is_partial else "The job"
            return (
                f"{job} would fit by spilling up to "
                f"{format_size(self.peak_spilled)} to the host: it asks for {requested} at its "
                f"peak, with {format_size(self.peak_reserved)} reserved on the device."
            )
        if self.efficiency is None:
            return "Nothing is allocated in what was recorded."
        finding = "For the part of the job that was recorded, " * self.is_partial + (
            f"torchmem's allocator would reserve {format_size(self.peak_reserved)} for a peak of "
            f"{requested} requested ({self.efficiency:.1%} in use)."
        )
        if self._saved_bytes:
            finding += (
                f" That is {format_size(abs(self._saved_bytes))} "
                f"{'less' if self._saved_bytes > 0 else 'more'} than the recorded run reserved."
            )
        return finding

    def _notes(self) -> Iterator[str]:
        yield from self.omissions
        if self.streams > 1:
            yield (
                f"The job uses {self.streams} streams, which share only the memory that the GPU "
                "has finished with. The file does not say when that was, so a live run may differ."
            )
        if self.other_devices:
            yield f"The file also covers {', '.join(self.other_devices)}: choose with --device."
        if self._saved_bytes > 0 and self.efficiency is not None:
            argument = '"cpu"' if self.device == "cpu" else ""
            yield f"To switch, call torchmem.install({argument}) at the start of the program."


def replay(
    source: object,
    *,
    device: Device = None,
    limit: int | str | None = None,
    spill: int | str | None = None,
    then_allocate: int = 0,
) -> ReplayResult:
    """Runs a job's allocations through the allocator on a simulated device.

    Args:
        source: A `Trace`, a snapshot with history, or the path of one of those or of a text trace.
        device: Which of the source's devices; by default the one that ran out of memory, or else
            the fullest GPU, or else the CPU.
        limit: The most that may be reserved. Requests that do not fit are counted and skipped.
        spill: The most host memory that may serve requests which do not fit in `limit`.
        then_allocate: One more request at the end, such as the one that ran out of memory.

    Raises:
        FileFormatError: The source is damaged, past a limit, or holds no allocations to replay.
        ValueError: It does not cover the device.
    """
    if spill is not None and limit is None:
        raise ValueError("nothing spills without a limit: give the device's size as the limit")
    bounds = _Bounds(None if limit is None else parse_size(limit), parse_size(spill or 0))
    run = _replay_file if isinstance(source, str | os.PathLike) else _replay_loaded
    with showing("Replaying"):
        return run(source, device, bounds, then_allocate)


def _replay_file(source: Any, device: Device, bounds: _Bounds, then_allocate: int) -> ReplayResult:
    if not os.path.isdir(source):
        with naming(source), open(source, "rb") as file:
            if (pieces := _text_pieces(file)) is not None:
                engine = Replay(CPU if parse_device(device) == CPU else 0, *bounds)
                for piece in pieces:
                    engine.feed_text(piece)
                    show_position(file)
                engine.feed_text(b"")
                return _finish(engine, None, bounds, then_allocate)
            if not file.seekable():
                raise FileFormatError("only a text trace can come from a pipe: save this first")

    loaded = load(source)
    with naming(source):
        return _replay_loaded(loaded, device, bounds, then_allocate)


def _text_pieces(file: BufferedReader) -> Iterator[bytes] | None:
    """Unpacks a text trace. For any other file it reads nothing, and returns None."""
    start = file.peek(_PIECE_BYTES)
    if start.startswith(_XZ_MAGIC):
        return _unxz(file)
    if start.startswith(GZIP_MAGIC):
        with contextlib.suppress(zlib.error):  # Loading it as a pickle will say what is wrong.
            unzipped = zlib.decompressobj(_GZIP_WINDOW_BITS).decompress(start, _PIECE_BYTES)
            return _gunzip(file) if _TEXT_START.match(unzipped) else None
    return iter(lambda: file.read(_PIECE_BYTES), b"") if _TEXT_START.match(start) else None


def _gunzip(file: BufferedReader) -> Iterator[bytes]:
    with unzipping(file) as unzipped:
        yield from iter(lambda: unzipped.read(_PIECE_BYTES), b"")


def _unxz(file: BufferedReader) -> Iterator[bytes]:
    """Unlike lzma.open, this bounds the decoder's memory and the size of the output."""
    decoder: lzma.LZMADecompressor | None = None
    packed_bytes, unpacked_bytes = 0, 0
    data = b""
    while True:
        if not data and (decoder is None or decoder.needs_input):
            data = file.read(_PIECE_BYTES)
            packed_bytes += len(data)
            if not data and decoder is None:
                return
            if not data:
                raise FileFormatError("the xz data is cut short")
        if decoder is None:  # Streams may follow one another, with zeros between them.
            if not (data := data.lstrip(b"\0")):
                continue
            decoder = lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY_BYTES)
        try:
            piece, data = decoder.decompress(data, _PIECE_BYTES), b""
        except lzma.LZMAError as error:
            raise FileFormatError(f"the xz data cannot be read: {error}") from None
        # Appending " #" lets a first piece that is only whitespace pass.
        if not unpacked_bytes and not _TEXT_START.match(piece + b" #"):
            raise FileFormatError("of xz files, only a text trace is read: unpack this with unxz")
        unpacked_bytes += len(piece)
        if unpacked_bytes > _XZ_ALLOWANCE_BYTES + MAX_XZ_RATIO * packed_bytes:
            raise FileFormatError(
                f"it unpacks to more than the limit of {MAX_XZ_RATIO:,} times its size; "
                "if you trust it, unxz it first"
            )
        if piece:
            yield piece
        if decoder.eof:
            data, decoder = decoder.unused_data, None


def _choose_device(device: Device, activity: Mapping[int, float], failed: int | None) -> int:
    """`activity` has each device's peak, and `failed` is the device that ran out of memory."""
    index = META if str(device) == "meta" else parse_device(device)
    if index is None and failed in activity and (device is None or failed != CPU):
        index = failed
    candidates = [each for each in activity if each == index or (index is None and each != CPU)]
    if device is None and not candidates:
        return CPU
    if not candidates:
        covered = ", ".join(map(device_name, sorted(activity)))
        raise ValueError(f"nothing was recorded on {device}, only on {covered}")
    return max(candidates, key=activity.__getitem__)


def _cached_at_start(trace: Trace, device: int) -> int:
    """The bytes that were cached when recording began, or 0 if that is a usual amount."""
    summary = trace._data.devices.get(device)
    if summary is None or not summary.peak_reserved_bytes:
        return 0
    start = timeline_of(trace._data, device_name(device)).moments[0]
    reserved, used = start.reserved_bytes, start.live_bytes
    return reserved - used if reserved > 1.05 * used + _USUAL_CACHE_BYTES else 0


def _missing_parts(trace: Trace, device: int) -> Iterator[str]:
    if not trace.complete:
        yield "The file is incomplete, so this covers only its intact part."
    if trace.window is not None:
        kept = "a flight recorder's window" if trace._data.is_window else "the latest events"
        yield f"This covers only {kept}, so the whole job may need more."
    elif cached := _cached_at_start(trace, device):
        yield (
            f"The recording began with {format_size(cached)} cached by earlier work, so the whole "
            "job may need more."
        )
    if trace._failed_or_was_stopped:
        yield "The program failed or was stopped, so the whole job may need more."


def _replay_loaded(
    source: object, device: Device, bounds: _Bounds, then_allocate: int
) -> ReplayResult:
    activity: Mapping[int, float]
    if isinstance(source, Trace):
        data, failure = source._data, source.out_of_memory
        activity = {
            index: each.peak_bytes
            for index, each in data.devices.items()
            if index != META or index == data.default_device
        }
        failed = None if failure is None else parse_device(failure.device)
        index = _choose_device(device, activity or {CPU: 0}, failed)
        engine = Replay(index, *bounds)
        engine.feed(data.core)
        missing, lacks_events = list(_missing_parts(source, index)), False
    elif isinstance(source, MemoryProbeSnapshot):
        contents, request = source._contents(), source.failed_request()
        activity = {index: each.peak_bytes for index, each in contents.coverage.items()}
        if not activity:
            raise FileFormatError(
                "the snapshot has no history to replay: call "
                "torch.cuda.memory._record_memory_history() before the job, or use `torchmem run`"
            )
        failed = None if request is None else request.device_index
        index = _choose_device(device, activity, failed)
        engine = Replay(index, *bounds)
        engine.feed((contents.history, contents.state))
        coverage = contents.coverage[index]
        missing, lacks_events = list(filter(None, [coverage.note])), coverage.lacks_events
    else:
        raise FileFormatError(
            f"a {type(source).__name__} cannot be replayed: give a trace or a snapshot with history"
        )
    return replace(
        _finish(engine, device_name(index), bounds, then_allocate),
        other_devices=tuple(device_name(each) for each in sorted(activity) if each != index),
        is_partial=bool(missing),
        omissions=(*missing, *[_FAILURE_LEFT_OUT] * (failed == index)),
        lacks_events=lacks_events,
    )


def _finish(
    engine: Replay, device: str | None, bounds: _Bounds, then_allocate: int
) -> ReplayResult:
    if device == "cpu" and bounds.spill_bytes:
        raise ValueError("only a GPU's memory can spill, and this job ran on the CPU")
    if then_allocate:
        engine.feed_request(then_allocate)
    figures: dict[str, Any] = engine.result()
    figures["recorded_peak_reserved"] = figures["recorded_peak_reserved"] or None
    return ReplayResult(device=device, limit=bounds.limit_bytes, **figures)
