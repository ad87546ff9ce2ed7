"""The still pictures in documents.

They are PNG, which every notebook viewer shows, with a transparent background and a grey that is
legible in light and dark themes. They avoid pyplot, so they open no figure and choose no backend,
and they neither use nor change the user's matplotlib style.
"""

import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchmem._base.sizes import format_size
from torchmem._base.text import clipped
from torchmem._document.timeline import COLORS, PHASES, Timeline
from torchmem._document.views import Piece

INK = "#7f868f"
USED, UNUSED = COLORS["parameter"], "#8b95a355"
GROWTH, FALL = COLORS["temporary"], COLORS["gradient"]
AWAITING = COLORS["activation"]

_SERIES = (
    *(COLORS[name] for name in ("parameter", "activation", "gradient", "temporary")),
    *(COLORS[name] for name in ("optimizer_state", "buffer", "workspace")),
    *("#d77fc4", "#9db53f", "#3bb8cf", "#c9622b", "#6470a8"),
)
_SPILLED = "#b3261e"
_PHASE_COLORS = dict(zip(PHASES, ("#8b95a355", "#8b95a3aa", "#8b95a3"), strict=True))
WIDTH_PIXELS = 760
_MOST_PNG_BYTES = 60_000
_MOST_SPANS = 150
_MOST_TICKS = 8
_MAP_ROWS = 6
_LARGEST_UNIT_BYTES = 1 << 50  # the largest unit that format_size can name
_STYLE = {
    "font.size": 8.5,
    "text.color": INK,
    "text.parse_math": False,
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": INK,
    "ytick.color": INK,
}


class Picture(NamedTuple):
    png: bytes
    description: str
    legend: Mapping[str, str]  # colours by name


class Curve(NamedTuple):
    name: str
    color: str
    sizes: Sequence[float]
    style: str = "-"


def series_color(position: int) -> str:
    return _SERIES[position % len(_SERIES)]


@contextlib.contextmanager
def _axes(height_pixels: int) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE):  # type: ignore[arg-type]
        yield Figure((WIDTH_PIXELS / 100, height_pixels / 100), layout="constrained").add_subplot()


def _picture(axes: Any, description: str, legend: Mapping[str, str]) -> Picture:
    """Saves the figure at the highest resolution at which the PNG fits the size limit."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    FigureCanvasAgg(axes.figure)
    for dots_per_inch in (200, 140, 100, 70, 35):
        png = io.BytesIO()
        axes.figure.savefig(
            png, format="png", dpi=dots_per_inch, transparent=True, metadata={"Software": None}
        )
        if png.tell() <= _MOST_PNG_BYTES:
            break
    return Picture(png.getvalue(), description, legend)


def _mark_sizes(axis: Any, low: float, high: float) -> None:
    """Puts ticks at round numbers of a binary unit."""
    from matplotlib.ticker import MaxNLocator

    unit = min(1024 ** (max(int(max(high, -low)).bit_length() - 1, 0) // 10), _LARGEST_UNIT_BYTES)
    values = MaxNLocator(4, steps=[1, 2, 5, 10], min_n_ticks=2).tick_values(low / unit, high / unit)
    ticks = [value * unit for value in values if low <= value * unit <= high]
    name = format_size(unit).split()[1]
    axis.set_ticks(ticks, [f"{tick / unit:g} {name}" if tick else "0" for tick in ticks])


def _size_axis(axes: Any, highest: float) -> None:
    top = max(highest * 1.08, 4)
    axes.set_ylim(0, top)
    _mark_sizes(axes.yaxis, 0, top)
    axes.grid(axis="y", color=INK, alpha=0.25, linewidth=0.5)
    axes.set_axisbelow(True)


def _count_axis(axes: Any, title: str, last: int) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.set_xlim(0, max(last, 1))
    axes.set_xlabel(title)
    axes.xaxis.set_major_locator(MaxNLocator(_MOST_TICKS, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _drawable(name: str, fallback: str) -> str:
    """The name if it is ASCII. The font lacks most other scripts, and matplotlib would warn."""
    return clipped(name, 16) if name.isascii() and name.isprintable() else fallback


def _draw_phases(axes: Any, timeline: Timeline) -> dict[str, str]:
    if not 1 < len(timeline.spans) <= _MOST_SPANS:
        return {}
    legend: dict[str, str] = {}
    for phase, name in enumerate(PHASES):
        spans = [
            (span.begin_position, span.end_position - span.begin_position)
            for span in timeline.spans
            if span.phase == phase
        ]
        if spans:
            color = legend[f"{name} (top strip)" if not legend else name] = _PHASE_COLORS[name]
            transform = axes.get_xaxis_transform()
            axes.broken_barh(spans, (1, 0.035), fc=color, transform=transform, clip_on=False)
    return legend


def memory_over_time(timeline: Timeline) -> Picture:
    positions = timeline.moments.column("position").tolist()
    live = timeline.moments.column("live_bytes").tolist()
    reserved = timeline.moments.column("reserved_bytes").tolist()
    levels = {name: sizes for name, sizes in timeline.levels().items() if any(sizes)}
    legend = {name.replace("_", " "): COLORS[name] for name in levels}
    # The last moment lasts for one event, like any other.
    steps = [*positions, positions[-1] + 1]
    with _axes(230) as axes:
        if levels:
            areas = [[*sizes, sizes[-1]] for sizes in levels.values()]
            axes.stackplot(steps, areas, colors=list(legend.values()), step="post", linewidth=0)
        if any(kept > used for kept, used in zip(reserved, live, strict=True)):
            axes.step(steps, [*reserved, reserved[-1]], "--", where="post", color=INK, lw=1)
            legend["reserved (dashed)"] = INK
        if any(0 < kept < used for kept, used in zip(reserved, live, strict=True)):
            floor = [min(kept or used, used) for kept, used in zip(reserved, live, strict=True)]
            edges = [*floor, floor[-1]], [*live, live[-1]]
            axes.fill_between(steps, *edges, step="post", color=_SPILLED, linewidth=0)
            legend["spilled to the host"] = _SPILLED
        peak = max(live)
        axes.plot([positions[live.index(peak)] + 0.5], [peak], marker=7, color=INK, clip_on=False)
        legend |= _draw_phases(axes, timeline)
        _size_axis(axes, max(peak, *reserved))
        _count_axis(axes, f"Allocations and frees on {timeline.device}", steps[-1])
        description = f"Memory on {timeline.device} over time, with a peak of {format_size(peak)}"
        return _picture(axes, description, legend)


def curves(series: Sequence[Curve], title: str, labels: Sequence[str] = ()) -> Picture | None:
    """Sizes at 0, 1, 2 and so on, or at `labels`. A size that is not known is NaN."""
    count = max((len(line.sizes) for line in series), default=0)
    if not count:
        return None
    solid = [list(line.sizes) for line in series if line.style == "-"]
    series = [line for line in series if line.style != "--" or list(line.sizes) not in solid]
    with _axes(190) as axes:
        for line in series:
            marker = "o" if count <= 40 and line.style == "-" else None
            style = {"marker": marker} if marker else {}
            axes.plot(
                line.sizes, line.style, color=line.color, lw=1.4, ms=4, clip_on=False, **style
            )
        _size_axis(axes, max((s for line in series for s in line.sizes if s > 0), default=0))
        _count_axis(axes, title, count - 1)
        if labels:
            ticks = range(0, count, -(-count // _MOST_TICKS))
            axes.set_xticks(ticks, [_drawable(labels[tick], f"#{tick}") for tick in ticks])
        legend = {line.name: line.color for line in series if line.name}
        return _picture(axes, f"Memory by {title.lower()}", legend)


def prediction(rows: Sequence[tuple[int, int, int, int]], tried: Sequence[int]) -> Picture:
    """Each row is a job's size, its peak, and the least and the most that the peak may be."""
    sizes, peaks, lows, highs = zip(*rows, strict=True)
    with _axes(190) as axes:
        axes.fill_between(sizes, lows, highs, color=UNUSED, lw=0)
        axes.plot(sizes, peaks, color=USED, lw=1.4)
        axes.plot(tried, [peaks[sizes.index(size)] for size in tried], "o", color=GROWTH, ms=4)
        _size_axis(axes, max(highs))
        _count_axis(axes, "Size", sizes[-1])
        return _picture(axes, "The peak by size", {"ran": GROWTH, "predicted": USED})


def areas(times: Sequence[float], series: Sequence[Curve], description: str) -> Picture | None:
    """Stacks the series, the first at the bottom. Times are in seconds."""
    series = [one for one in series if any(one.sizes)]
    if len(times) < 2 or times[-1] <= times[0] or not series:
        return None
    with _axes(210) as axes:
        colors = [one.color for one in series]
        axes.stackplot(times, [one.sizes for one in series], colors=colors, linewidth=0)
        _size_axis(axes, max(map(sum, zip(*(one.sizes for one in series), strict=True))))
        axes.set(xlim=(times[0], times[-1]), xlabel="Seconds (resident memory of the whole job)")
        return _picture(axes, description, {one.name: one.color for one in series})


def strips(
    rows: Sequence[tuple[str, Sequence[tuple[int, str]]]],
    description: str,
    legend: Mapping[str, str],
) -> Picture:
    """Draws a stacked bar for each row. A row is a name and a list of (size, colour)."""
    with _axes(32 + 24 * len(rows)) as axes:
        for height, (_, parts) in enumerate(rows):
            starts = itertools.accumulate((size for size, _ in parts), initial=0)
            spans = [(start, size) for start, (size, _) in zip(starts, parts, strict=False)]
            axes.broken_barh(spans, (height - 0.38, 0.76), fc=[color for _, color in parts])
        longest = max(1, *(sum(size for size, _ in parts) for _, parts in rows))
        axes.set(xlim=(0, longest), ylim=(len(rows) - 0.5, -0.5))
        _mark_sizes(axes.xaxis, 0, longest)
        axes.set_yticks(range(len(rows)), [name for name, _ in rows])
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        drawn = {color for _, parts in rows for size, color in parts if size}
        return _picture(axes, description, {name: c for name, c in legend.items() if c in drawn})


def shares(sizes: Sequence[int], most: int) -> Picture:
    """One bar, with a colour for each of the first `most` sizes."""
    parts = [(size, series_color(position)) for position, size in enumerate(sizes[:most])]
    return strips([("", [*parts, (sum(sizes[most:]), UNUSED)])], "Each row's share", {})


def _wrapped(start: int, size: int, width: int) -> Iterator[tuple[int, int, int]]:
    """Cuts a range at the ends of rows. Yields each part's row, offset and size."""
    while size > 0:
        row, offset = divmod(start, width)
        part = min(size, width - offset)
        yield row, offset, part
        start, size = start + part, size - part


def blocks_and_holes(device: str, pieces: Sequence[Piece]) -> Picture | None:
    """Draws the segments end to end, wrapped over several rows like text."""
    total = sum(piece.size_bytes for piece in pieces)
    if not total:
        return None
    width = -(-total // _MAP_ROWS)
    spans: dict[tuple[int, str], list[tuple[int, int]]] = {}
    segments, start = [], 0
    for piece in pieces:
        if piece.segment_bytes:
            segments.append(divmod(start, width))
        color = AWAITING if piece.state == "awaiting_free" else USED
        unused = piece.size_bytes - piece.active_bytes
        for size, shade in ((piece.active_bytes, color), (unused, UNUSED)):
            for row, offset, part in _wrapped(start, size, width):
                spans.setdefault((row, shade), []).append((offset, part))
            start += size
    with _axes(130) as axes:
        for (row, shade), each in spans.items():
            axes.broken_barh(each, (row - 0.32, 0.64), fc=shade, antialiased=False)
        rows, offsets = [row for row, _ in segments], [offset for _, offset in segments]
        if len(segments) <= _MOST_SPANS:
            ends = [row - 0.46 for row in rows], [row + 0.46 for row in rows]
            axes.vlines(offsets, *ends, color=INK, lw=1, clip_on=False)
        axes.set(xlim=(0, width), ylim=(_MAP_ROWS - 0.5, -0.5), xticks=[], yticks=[])
        axes.spines[:].set_visible(False)
        axes.set_xlabel(f"The segments of {device}, end to end. A row is {format_size(width)}.")
        names = {USED: "allocated", AWAITING: "awaiting its free", UNUSED: "free"}
        legend = {name: shade for shade, name in names.items() if any(shade in k for k in spans)}
        return _picture(axes, f"The blocks and holes of {device}", legend)
