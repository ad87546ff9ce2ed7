"""The verdict on growth, as plain data that a trace can keep, and its wording.

`_leaks` reaches the verdict. It is here because reading a trace must not need torch.
"""

import dataclasses
import linecache
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from torchmem._base.frames import short_path
from torchmem._base.records import checked
from torchmem._base.sizes import format_size
from torchmem._document import Displayed, terminal
from torchmem._document import blocks as doc

SECONDS = "seconds"  # the unit of a program that took no steps

_SITES_SHOWN = 5
_NOTES_SHOWN = 3
_CHILDREN_NAMED = 4
# How a site's title goes on after its rate, by the kind of memory.
_TITLES = {
    "tensors": ", allocated at {}",
    "heap": " outside tensors, allocated at {}",
    "autograd nodes": " of autograd nodes, in a graph whose newest tensor was allocated at {}",
    "free heap": " of heap that is free but stays resident, between blocks allocated at {}",
    "copied pages": " of pages that forked children copy on write, with objects allocated at {}",
}
_TITLES_WITHOUT_LINE = {
    "free heap": " of heap that is free but stays resident",
    "unexplained": " of resident memory that no allocation that torchmem sees explains",
    "process": ", as seen from outside",
}


class Limit(NamedTuple):
    """The bound of a container that is still filling, and its size once it is full."""

    entries: int
    capacity: int
    bytes: int


def source_check(file: str | None, line: int | None) -> int | None:
    """A trace holds no source code. It holds this, to tell whether the file at hand still fits."""
    text = _source(file, line)
    return zlib.crc32(text.encode(errors="replace")) if text else None


def _source(file: str | None, line: int | None) -> str:
    is_readable = file in linecache.cache or (
        os.path.isfile(file or "") and str(file)[-3:] == ".py"
    )
    return linecache.getline(str(file), line or 0).strip() if is_readable else ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrowthSite:
    """A source line whose memory grows, and who holds it. `process` is None for the first one."""

    file: str | None = None
    line: int | None = None
    device: str = "cpu"
    op: str | None = None
    memory: str = "tensors"
    bytes: int = 0
    count: int = 0
    bytes_per_step: int | float = 0
    nodes_per_step: int | float = 0
    per: str = "step"  # or "second", if its process and the first took no steps
    process: str | None = None
    holder: str = ""
    holders: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    suspects: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    keeping_line: int | None = None  # where the holder gains it, in the same file
    limit: Limit | None = None
    room_bytes: int | None = None  # how much higher a GPU's peak could go
    advice: str = ""
    held_by: list[str] = dataclasses.field(default_factory=list)  # the report's lines on holders
    remarks: list[str] = dataclasses.field(default_factory=list)
    source_checks: list[int | None] = dataclasses.field(default_factory=list)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        limit = fields.get("limit")
        return checked(cls, {**fields, "limit": limit and checked(Limit, limit)})

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "limit": self.limit and self.limit._asdict()}

    def scaled(self, factor: float, per: str) -> Self:
        return dataclasses.replace(
            self, bytes_per_step=round(self.bytes_per_step * factor), per=per
        )

    def _title(self) -> str:
        place = "an unknown line" if self.file is None else f"{short_path(self.file)}:{self.line}"
        place += f" (`{self.op}`)" if self.op else ""
        where = "" if self.device == "cpu" else f" on {self.device}"
        where += f" in {self.process}" if self.process else ""
        if self.bytes_per_step:
            rest = _TITLES.get(self.memory, "").format(place)
            rest = _TITLES_WITHOUT_LINE.get(self.memory, rest) if self.file is None else rest
            return f"{format_size(self.bytes_per_step)} a {self.per}{where}{rest}:"
        if self.nodes_per_step:
            return f"A graph{where} whose newest tensor was allocated at {place}:"
        blocks = "" if self.count == 1 else f" in {self.count:,} blocks"
        return f"{format_size(self.bytes)}{blocks}{where}, allocated at {place}:"

    def _code(self, line: int | None) -> list[doc.Line]:
        check = source_check(self.file, line)
        if check is None or check not in self.source_checks:
            return []
        source, room = _source(self.file, line), terminal.width() - 4
        return [doc.Line(source if len(source) <= room else f"{source[: room - 3]}...", 4, "code")]

    def outline(self) -> doc.Outline:
        lines = [doc.Line(self._title(), style="prose"), *self._code(self.line)]
        # A path stays on one line, so that it can be searched for and copied.
        lines += [doc.Line(text, 2) for text in self.held_by]
        if self.keeping_line is not None:
            lines.append(doc.Line(f"Kept at line {self.keeping_line}:", 2))
            lines += self._code(self.keeping_line)
        remarks = list(self.remarks)
        if self.nodes_per_step:
            rate = f"{round(self.nodes_per_step, 2):g}"
            remarks.append(f"Its autograd graph grows by {rate} node{'s' * (rate != '1')} a step.")
        if self.limit is not None:
            remarks.append(
                f"It is bounded, and still filling: it has {self.limit.entries:,} of "
                f"{self.limit.capacity:,} entries, and will take {format_size(self.limit.bytes)} "
                "when full."
            )
        lines.append(doc.Line(" ".join([*remarks, self.advice]), 2, "prose"))
        return doc.Outline(lines, is_key=True)


def _over_children(sites: Sequence[GrowthSite]) -> GrowthSite:
    if len(sites) == 1:
        return sites[0]
    names = [str(site.process) for site in sites]
    listed = ", ".join(names[:_CHILDREN_NAMED] + ["..."] * (len(names) > _CHILDREN_NAMED))
    rate = sum(site.bytes_per_step for site in sites)
    together = f"{len(names)} children together ({listed})"
    return dataclasses.replace(sites[0], bytes_per_step=rate, process=together)


def site_blocks(sites: Sequence[GrowthSite], count: int | None = None) -> doc.Blocks:
    """`count` is that of all the sites, if only the first are given.

    Workers run the same code and so have the same leak, which is shown once.
    """
    alike: dict[object, list[GrowthSite]] = {}
    for site in sites:
        cause = (site.file, site.line, site.device, site.memory, site.holder, site.per, site.limit)
        can_be_shared = site.process and site.file and site.bytes_per_step
        alike.setdefault(cause if can_be_shared else id(site), []).append(site)
    groups = []
    for group in alike.values():
        is_one_each = len({site.process for site in group}) == len(group)
        groups += [group] if is_one_each else [[site] for site in group]
    shown = groups[:_SITES_SHOWN]
    yield from (_over_children(group).outline() for group in shown)
    if (rest := (count or len(sites)) - sum(map(len, shown))) > 0:
        yield doc.Remark(f"{rest:,} smaller {'site is' if rest == 1 else 'sites are'} not shown.")


@dataclasses.dataclass(frozen=True, repr=False)
class Growth(Displayed):
    """Whether memory was still growing when a program's steps ended."""

    unit: str
    steps: int
    seconds: int | float  # that those steps took
    is_judged: bool = True  # False if there were too few steps
    sites: list[GrowthSite] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # on what rose, and is no leak
    doubts: list[str] = dataclasses.field(default_factory=list)

    @property
    def verdict(self) -> Literal["grows", "steady", "unknown"]:
        if self.sites:
            return "grows"
        return "steady" if self.is_judged and not self.doubts else "unknown"

    @property
    def bytes_per_step(self) -> int | float:
        return sum(site.bytes_per_step for site in self.sites if site.per == self.sites[0].per)

    @property
    def reason(self) -> str | None:
        """Why the verdict is unknown."""
        if self.verdict != "unknown":
            return None
        if self.is_judged:
            return " ".join(self.doubts[:_NOTES_SHOWN])
        if self.unit == SECONDS:
            return "The program called no module and no optimizer, and did not run for long."
        return f"Too few {self.unit} ({self.steps}) to tell whether memory grows."

    def finding(self) -> str:
        over = f"{self.steps:,} {self.unit}"
        if self.reason is not None:
            is_whole = not self.is_judged and self.unit != SECONDS
            return self.reason if is_whole else f"Cannot tell whether memory grows. {self.reason}"
        if not self.sites:
            return " ".join([f"Memory did not keep growing over {over}.", *self.notes])
        if not self.bytes_per_step:
            return f"An autograd graph kept growing over {over}."
        return (
            f"Memory grew by {format_size(self.bytes_per_step)} a {self.sites[0].per} over {over}."
        )

    def _document(self) -> doc.Document:
        blocks = [
            doc.Finding(self.finding(), is_alarming=bool(self.sites)),
            *site_blocks(self.sites),
        ]
        fields = ("process", "file", "line", "device", "memory", "bytes_per_step", "holder")
        return doc.Document(blocks, {"sites": lambda: doc.Table.of_fields(self.sites, fields)})

    def __repr__(self) -> str:
        return f"<Growth: {self.finding()}>"

    @classmethod
    def from_dict(cls, fields: object) -> Self:
        sites = checked(_SavedSites, fields).sites
        assert isinstance(fields, dict)
        return checked(cls, {**fields, "sites": [GrowthSite.from_dict(site) for site in sites]})

    def to_dict(self) -> dict[str, Any]:
        derived = {name: getattr(self, name) for name in ("verdict", "reason", "bytes_per_step")}
        return {**derived, **vars(self), "sites": [site.to_dict() for site in self.sites]}


class _SavedSites(NamedTuple):
    sites: list[dict[str, Any]]
