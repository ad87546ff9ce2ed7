"""Predicts a step's peak at sizes that were not run."""

import dataclasses
import functools
import gc
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torchmem._base.devices import CPU, META, Device, device_name
from torchmem._base.errors import TorchmemError, UnsupportedError
from torchmem._base.sizes import format_size, parse_size
from torchmem._base.undisturbed import uncompiled
from torchmem._core import host, ledger
from torchmem._core.scaling import Scaling
from torchmem._document import Displayed, charts
from torchmem._document import blocks as doc
from torchmem._trace.data import TraceData
from torchmem._trace.groups import GROUPINGS, IN_JSON, REPORTED, Groups, data_tables, group_tables
from torchmem._trace.moment import Moment
from torchmem._trace.report import place
from torchmem._trace.rows import Allocation

_FEWEST_SIZES, _MOST_SIZES = 3, 16  # TM_MOST_SIZED_RUNS
_REACH = 16  # The fit is checked, and drawn, up to this many times the largest size.
_LARGEST_SIZE = 1 << 40
_PLOTTED_POINTS = 64
# The shares of the peak that blocks with no exact fit may put in doubt.
_MOST_UNEVEN, _MOST_REPEATED = 0.01, 0.05
# What an allocator reserves beyond the peak. Torch's empties its cache before it gives up.
_USUAL_WASTE, _OUR_WASTE = 0.1, 0.02
_USUAL_CONTEXT_BYTES = 1 << 30
_REALLY_RAN = "The step really ran, twice at each size, with all its effects on the model."


class PredictedPeak(Displayed):
    """The peak of a step at `size`.

    `bytes` is the likeliest figure. It lies between `low_bytes` and `high_bytes`, which differ if
    kernels choose their scratch memory by size.
    """

    def __init__(self, prediction: "Prediction", size: int) -> None:
        self._prediction, self.size, self.device = prediction, size, prediction.device
        self.bytes, self.low_bytes, self.high_bytes = prediction._checked(size)

    @functools.cached_property
    def _moment(self) -> Moment:
        return Moment(self._prediction._data, self._prediction._scaling.moment(self.size))

    @functools.cached_property
    def reserved_bytes(self) -> int:
        """What torchmem's allocator would reserve."""
        return self._prediction._scaling.reserved(self.size)

    def by(self, grouping: str) -> Groups:
        """Groups what would be alive at the peak, as `Peak.by` does."""
        return self._moment.by(grouping)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("device", "size", *_FIGURES)}
        groups = {f"by_{by}": list(map(dataclasses.asdict, self.by(by))) for by in IN_JSON}
        return {"kind": "predicted_peak", **fields, **groups}

    def _blocks(self) -> doc.Blocks:
        peak, low, high = (format_size(getattr(self, name)) for name in _FIGURES)
        doubt = f" With kernels' scratch memory it may be from {low} to {high}." * (low != high)
        yield doc.Finding(
            f"At size {self.size:,}, the peak on {self.device} would be {peak}.{doubt}"
        )
        if self.bytes:
            yield from group_tables(self, REPORTED)

    def _document(self) -> doc.Document:
        return doc.Document(self._blocks(), data_tables(self, GROUPINGS))

    def __repr__(self) -> str:
        return f"<PredictedPeak of {format_size(self.bytes)} at size {self.size}>"


_FIGURES = ("bytes", "low_bytes", "high_bytes")


def _parse_job_size(size: int) -> int:
    if not 1 <= operator.index(size) <= _LARGEST_SIZE:
        raise ValueError(f"a size is a whole number from 1 to 2**40, not {size!r}")
    return int(size)


class Prediction(Displayed):
    """What `predict()` returns. `outside_bytes` is the device's memory that held no tensor."""

    def __init__(self, data: TraceData, device: int, runs: list[tuple[int, int, int]]) -> None:
        self._data, self._scaling = data, Scaling(data.core, device, [*runs])
        self.device, self.sizes = device_name(device), [size for size, _, _ in runs]
        self.outside_bytes, self._waste = _overheads(device, data.device(self.device).end_bytes)
        for size in (self.sizes[-1], _REACH * self.sizes[-1]):
            self._checked(size)
        if self._scaling.is_flat():
            raise TorchmemError(
                f"cannot predict: no activation grew over sizes {self.sizes}, so the step pads or "
                "splits its input, or has a number of ops that depends on the size. Try sizes "
                "that are further apart, in multiples of its padding or its number of passes"
            )

    def _refusal(self, size: int, *, is_repeated: bool) -> TorchmemError:
        row, evidence = self._scaling.culprit(size, is_repeated)
        block = Allocation(self._data, row)
        where = place(block.op, block.module, block.line) or "a tensor"
        figures, sizes = (
            "{:,.0f}, {:,.0f} and {:,.0f}".format(*each) for each in (evidence, self.sizes[-3:])
        )
        if is_repeated:
            return TorchmemError(
                f"cannot predict: the number of ops depends on the size or on the data. {where} "
                f"made {figures} tensors at sizes {sizes}"
                + ". Size 1 often takes another path"
                * (self.sizes[0] == 1)
            )
        return TorchmemError(
            f"cannot predict: {where} allocated {figures} bytes at sizes {sizes}, which fits no "
            "formula. Its shape is data-dependent, or is rounded: if so, try larger sizes, in "
            "multiples of the model's stride"
        )

    def _checked(self, size: int) -> tuple[int, int, int]:
        """The figures of a peak. Raises TorchmemError if too much of it is in doubt."""
        peak, scratch, uneven, repeated = self._scaling.peak(size)
        if repeated[1] - repeated[0] > _MOST_REPEATED * peak:
            raise self._refusal(size, is_repeated=True)
        if uneven[1] - uneven[0] > _MOST_UNEVEN * peak:
            raise self._refusal(size, is_repeated=False)
        lows, highs = zip(scratch, uneven, repeated, strict=True)
        return peak, min(lows), max(highs)

    def peak(self, size: int) -> PredictedPeak:
        """Returns the peak that `step(size)` would have, once it has warmed up."""
        return PredictedPeak(self, _parse_job_size(size))

    def largest(self, memory: int | str, *, outside: int | str | None = None) -> int:
        """Returns the largest size that fits in `memory`, or 0 if none does.

        It leaves room for the allocator's waste, and for `outside`: by default `outside_bytes`.
        """
        spare = parse_size(memory) - (
            self.outside_bytes if outside is None else parse_size(outside)
        )

        def fits(size: int) -> bool:
            try:
                return self._scaling.peak(size)[0] * (1 + self._waste) <= spare
            except UnsupportedError:  # The bytes overflow.
                return False

        if fits(_LARGEST_SIZE):
            raise TorchmemError("the step's memory does not grow with its size, so any size fits")
        low, high = 0, _LARGEST_SIZE
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        if low:
            self._checked(low)
        return low

    def _peaks(self) -> list[PredictedPeak]:
        factors = (1 << power for power in range(1, int(math.log2(_REACH)) + 1))
        return [self.peak(size) for size in (*self.sizes, *(self.sizes[-1] * f for f in factors))]

    def _curve(self) -> charts.Picture:
        last = _REACH * self.sizes[-1]
        sizes = sorted(
            {*range(self.sizes[0], last, -(-last // _PLOTTED_POINTS)), *self.sizes, last}
        )
        rows = [
            (size, peak, *scratch)
            for size in sizes
            for peak, scratch, *_ in [self._scaling.peak(size)]
        ]
        return charts.prediction(rows, self.sizes)

    def _table(self) -> doc.Table:
        return doc.Table.of_fields(self._peaks(), ("size", *_FIGURES))

    def to_dict(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("device", "sizes", "outside_bytes")}
        table = self._table()
        peaks = [dict(zip(table.headers, row, strict=True)) for row in table.rows]
        return {"kind": "prediction", **fields, "peaks": peaks}

    def _blocks(self) -> doc.Blocks:
        peaks = self._peaks()
        tried, last = peaks[len(self.sizes) - 1], peaks[-1]
        yield doc.Finding(
            f"The peak on {self.device} was {format_size(tried.bytes)} at size {tried.size:,}, and "
            f"would be {format_size(last.bytes)} at size {last.size:,}."
        )
        yield doc.Chart(self._curve)
        rows = [[f"{peak.size:,}", doc.Size(peak.bytes), self._origin(peak)] for peak in peaks]
        yield doc.Table(["Size", "Peak", "From"], rows, "rrl", bar_column=1)
        yield doc.Remark(_REALLY_RAN)

    def _origin(self, peak: PredictedPeak) -> str:
        low, high = format_size(peak.low_bytes), format_size(peak.high_bytes)
        if peak.size in self.sizes:
            return "a run"
        return "the fit" + f": {low} to {high}" * (low != high)

    def _document(self) -> doc.Document:
        return doc.Document(self._blocks(), {"peaks": self._table})

    def __repr__(self) -> str:
        return f"<Prediction on {self.device} from sizes {self.sizes}>"


def _overheads(device: int, tensor_bytes: int) -> tuple[int, float]:
    """The bytes outside torch's allocator now, and the share that the allocator adds to a peak."""
    import torch

    from torchmem._allocator import is_installed

    waste = _OUR_WASTE if is_installed("cpu" if device == CPU else "cuda") else _USUAL_WASTE
    if device == META:
        return _USUAL_CONTEXT_BYTES, waste
    if device == CPU:
        resident_bytes, _ = host.resident_bytes() or (0, 0)
        return max(resident_bytes - tensor_bytes, 0), waste
    free, total = torch.cuda.mem_get_info(device)
    return max(total - free - torch.cuda.memory_reserved(device), 0), waste


@uncompiled
def predict(
    step: Callable[[int], object], sizes: Iterable[int] = (2, 3, 4), *, device: Device = None
) -> Prediction:
    """Runs `step(size)` at small sizes, to predict its peak at large ones.

    The step really runs, twice at each size, so a training step updates the model. A size is
    whatever the step makes of it: a batch, a sequence length or an image's side.

    Raises:
        TorchmemError: Sizes or counts of tensors follow no formula, as with data-dependent shapes.
    """
    from torchmem._trace.recording import Recording

    ordered = sorted(set(map(_parse_job_size, sizes)))
    if not _FEWEST_SIZES <= len(ordered) <= _MOST_SIZES:
        raise ValueError(f"predict needs from 3 to 16 different sizes, not {len(ordered)}")
    recording, runs = Recording((), None, stacks=True), {}
    with recording as trace:
        for size in ordered:
            # Both calls are on one line, so that what the warm-up leaves has the same stacks.
            for _ in range(2):
                gc.collect()
                first = ledger.next_serial()
                step(size)
                runs[size] = size, first, ledger.next_serial()
    data = trace._data
    summary = data.device(device)
    if not summary.allocation_count or any(first == end for _, first, end in runs.values()):
        where = device_name(summary.device)
        raise TorchmemError(f"cannot predict: the step allocated no tensor on {where}")
    return Prediction(data, summary.device, list(runs.values()))
