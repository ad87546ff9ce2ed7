"""Draws a running job, as one screen or as one line."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from torchmem._base.frames import short_path
from torchmem._base.sizes import format_size
from torchmem._base.text import clipped, format_duration, module_label, printable
from torchmem._document.timeline import CATEGORIES, COLORS
from torchmem._live.job import LiveJob
from torchmem._live.sources import DeviceState

_AXIS_WIDTH = 11
_TALLEST_CHART = 14
_LONGEST_LIST = 8
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def status(job: LiveJob) -> str:
    if job.is_running is None:
        return "waiting for a sign of life"
    if job.is_running:
        return "running"
    states = {source.data.state for source in job.roots if source.data is not None}
    return "ended" if states == {"complete"} else "killed, or stopped for long"


def _verdict(job: LiveJob) -> Iterator[str]:
    if (growth := job.growth) is None:
        return
    yield growth.finding()
    if first := job.first_to_fill:
        yield f"At that rate, {first[1]} runs out of memory in {format_duration(first[0])}."
    for site in growth.sites[:1]:
        yield site._title().removesuffix(":")
        if site.holder:
            yield f"Held by {site.holder}"


def line(job: LiveJob) -> str:
    def describe(row: dict[str, object], what: object) -> str:
        now, peak = (format_size(int(str(row[key]))) for key in ("bytes", "peak_bytes"))
        return f"{row['process']} {what}: {now}, peak {peak}"

    parts = [describe(row, row["device"]) for row in job.devices([*job.roots, *job.children])]
    parts += [describe(row, "resident") for row in job.processes()]
    return printable(" | ".join([status(job), *parts, *_verdict(job)]))


def _totals(job: LiveJob, most_rows: int) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in ("Process", "Memory", "Now", "Peak"):
        table.add_column(header, justify="right" if header in ("Now", "Peak") else "left")
    rows = [*job.devices([*job.roots, *job.children]), *job.processes()]
    if len(rows) > most_rows:
        rows = sorted(rows, key=lambda row: -row["bytes"])[:most_rows]
        table.caption, table.caption_justify = "The largest are shown.", "left"
    for row in rows:
        kind = f"tensors on {row['device']}" if "device" in row else "all that is resident"
        sizes = (format_size(row[key]) for key in ("bytes", "peak_bytes"))
        table.add_row(_text(clipped(row["process"], 30)), kind, *sizes)
    return table


def _cell(column: Sequence[int], low: float, high: float) -> tuple[str, str]:
    """The character and the colour of the part of a column between two levels."""
    sizes = [column[CATEGORIES.index(name)] for name in COLORS]
    tops = list(itertools.accumulate(sizes))
    overlaps = [
        min(top, high) - max(top - size, low) for top, size in zip(tops, sizes, strict=True)
    ]
    filled = min(max(tops[-1] - low, 0) / (high - low), 1)
    return _EIGHTHS[round(8 * filled)], list(COLORS.values())[overlaps.index(max(overlaps))]


def _chart(state: DeviceState, width: int, height: int) -> Iterator[Text]:
    columns = list(state.timeline)[-max(width - _AXIS_WIDTH, 1) :]
    top = max(*map(sum, columns), 1)
    for row in reversed(range(height)):
        label = format_size(top) if row == height - 1 else "0 B" * (row == 0)
        text = _text(f"{label:>{_AXIS_WIDTH - 1}} ")
        for column in columns:
            text.append(*_cell(column, top * row / height, top * (row + 1) / height))
        yield text
    legend = _text(" " * _AXIS_WIDTH)
    for name, color in COLORS.items():
        if any(column[CATEGORIES.index(name)] for column in columns):
            legend.append("█", color).append(f" {name.replace('_', ' ')} ")
    yield legend


def _largest(state: DeviceState, width: int, count: int) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    lists = []
    for grouping, label in (("line", short_path), ("module", module_label)):
        table.add_column("Now", justify="right", no_wrap=True)
        table.add_column(grouping.capitalize(), no_wrap=True)
        groups = state.alive.by(grouping)[:count]
        lists.append(
            [(format_size(g.bytes), clipped(label(g.key), max(width // 2 - 14, 8))) for g in groups]
        )
    for left, right in itertools.zip_longest(*lists, fillvalue=("", "")):
        table.add_row(*map(_text, (*left, *right)))
    return table


def screen(job: LiveJob, width: int, height: int) -> RenderableType:
    """The chart and the lists are for the process whose main device holds the most."""
    growth = job.growth
    style = "bold red" if growth is not None and growth.sites else ""
    verdict = [_text(text, style * (not index)) for index, text in enumerate(_verdict(job))]
    totals = _totals(job, max(height // 4, 2))
    parts: list[RenderableType] = [
        _text(f"{job.title}: {status(job)}", "bold"),
        *verdict,
        "",
        totals,
    ]
    sources = [source for source in (*job.roots, *job.children) if source.devices]
    spare = height - len(verdict) - totals.row_count - bool(totals.caption) - 8
    if sources and spare >= 4:
        source = max(sources, key=lambda each: each.devices[0].peak_bytes)
        state, listed = source.devices[0], min(spare // 2, _LONGEST_LIST)
        title = f"Tensors of {source.name} on {state.device}, at their highest in each second"
        parts += [
            "",
            _text(title, "dim"),
            *_chart(state, width, min(spare - listed, _TALLEST_CHART)),
        ]
        parts += ["", _largest(state, width, listed)]
    return Group(*parts)
