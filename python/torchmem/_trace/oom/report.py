"""A failed request in words: the finding, the evidence, and what to try."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchmem._base.frames import short_path
from torchmem._base.sizes import format_size
from torchmem._base.text import share
from torchmem._document import blocks as doc
from torchmem._document import charts
from torchmem._document.timeline import COLORS
from torchmem._trace import report as peaks
from torchmem._trace.groups import REPORTED, group_tables
from torchmem._trace.oom.errors import processes_named
from torchmem._trace.oom.figures import USUAL_OUTSIDE_BYTES, Diagnosis, Flag

if TYPE_CHECKING:
    from torchmem._trace.oom.result import OutOfMemory

_WORTH_SPILLING = 0.25  # of the device. A step that is further over takes many times as long.
_WORTH_ADVICE = 0.05  # the share of the capacity above which other waste also gets advice
_MANY_BLOCKS = 10

_USES = {
    "live_tensors": "live tensors",
    "fragmentation": "fragmentation: reserved, but in gaps that are of no use",
    "streams": "freed, but waiting on other streams",
    "graph_pools": "idle, but kept for CUDA graphs or memory pools",
    "free": "free",
}
_USE_COLORS = {
    "live_tensors": charts.USED,
    "fragmentation": charts.AWAITING,
    "streams": COLORS["optimizer_state"],
    "graph_pools": COLORS["gradient"],
    "outside": COLORS["workspace"],
    "free": charts.UNUSED,
}


def _outside_label(failure: "OutOfMemory") -> str:
    if Flag.ADDRESS_SPACE in failure._flags:
        return "the rest of this process"
    return "other processes and " + ("Python" if failure.device == "cpu" else "CUDA's libraries")


def _capacity_text(diagnosis: Diagnosis) -> str:
    if diagnosis.is_at_limit:
        return f"the limit of {format_size(diagnosis.figures.limit or 0)}"
    capacity = format_size(diagnosis.capacity or 0)
    if Flag.ADDRESS_SPACE in diagnosis.flags:
        return f"the {capacity} that this process's resource limit leaves for tensors"
    return f"the {capacity} that torch could get"


def _request(failure: "OutOfMemory") -> str:
    place = peaks.place(failure.op, failure.module, failure.line)
    phase = {"backward": " in backward", "optimizer": " in the optimizer"}.get(
        failure.phase or "", ""
    )
    size = format_size(failure.requested_bytes)
    return f"a request for {size} failed{phase}" + (f" ({place})." if place else ".")


def _holes_text(diagnosis: Diagnosis) -> str:
    largest = diagnosis.figures.largest_free
    if largest is not None and largest >= diagnosis.figures.requested:
        return (
            f". A free block of {format_size(largest)} was of no use, being another stream's or "
            "too large to split"
        )
    return f", in blocks of at most {format_size(largest)}" if largest else ""


def _cause(failure: "OutOfMemory") -> str:
    diagnosis = failure._diagnosis
    sizes = {use: format_size(size) for use, size in diagnosis.breakdown.items()}
    match failure.cause:
        case "request":
            return f"The request itself is too large: alone it exceeds {_capacity_text(diagnosis)}."
        case "live_tensors":
            held = f"{sizes['live_tensors']} of {_capacity_text(diagnosis)}"
            return f"The cause is live tensors, which held {held}."
        case "fragmentation":
            unused = f"{sizes['fragmentation']} was reserved but unused"
            return f"The cause is fragmentation: {unused}{_holes_text(diagnosis)}."
        case "streams":
            return (
                f"The cause is {sizes['streams']} that was freed but still waited on other streams."
            )
        case "graph_pools":
            return (
                f"The cause is {sizes['graph_pools']} that was idle but kept for CUDA graph pools."
            )
        case "other_processes":
            return (
                f"The cause is probably another process: {sizes['outside']} was in use outside "
                "this process's tensors and cache."
            )
        case _ if diagnosis.room is None:
            return "How much was free is not known."
        case _:
            return f"The cause is not clear, since {format_size(diagnosis.room or 0)} was free."


def finding(failure: "OutOfMemory") -> str:
    if failure.fatal is False:
        count = failure.failure_count or 1
        times = "once, and went on. On" if count == 1 else f"{count:,} times, and went on. Last, on"
        opening = f"The program ran out of memory {times}"
        return f"{opening} {failure.device}, {_request(failure)} {_cause(failure)}"
    return f"Out of memory on {failure.device}: {_request(failure)} {_cause(failure)}"


def _fragmentation_advice(failure: "OutOfMemory") -> Iterator[str]:
    capacity, replayed = failure._diagnosis.capacity or 0, failure.replayed_reserved_bytes
    if Flag.OUR_ALLOCATOR in failure._flags:
        yield (
            "torchmem's allocator moves free pages, so these gaps are in pages that also hold live "
            "tensors. Keep fewer small tensors for long, or allocate them together."
        )
        return
    switch = "Call torchmem.install() first, or pass --allocator to `torchmem run`"
    if replayed is None:
        doubt = " The history is partial, so it cannot show whether that is enough."
        yield f"{switch}: torchmem's allocator reuses such gaps.{doubt * failure._is_partial}"
    elif replayed <= capacity:
        yield (
            f"{switch}. Replayed on torchmem's allocator, the program gets past this request with "
            f"{format_size(replayed)} reserved, and {format_size(capacity - replayed)} to spare."
        )
    else:
        yield (
            f"Another allocator is not enough: replayed on torchmem's, the program needs "
            f"{format_size(replayed)}, which is {format_size(replayed - capacity)} too much."
        )
    if Flag.EXPANDABLE_SEGMENTS not in failure._flags:
        yield "PYTORCH_ALLOC_CONF=expandable_segments:True also lessens fragmentation."


def _waste_advice(failure: "OutOfMemory", use: str) -> Iterator[str]:
    size = format_size(failure.breakdown[use])
    if use == "fragmentation":
        yield from _fragmentation_advice(failure)
    elif use == "streams" and Flag.CAPTURING in failure._flags:
        yield (
            f"{size} waits because of record_stream(), and during a graph capture it waits until "
            "the end. Join the streams with wait_stream() before the free, and "
            "drop record_stream()."
        )
    elif use == "streams":
        yield (
            f"{size} waits because of record_stream(). Keep the host from running so far ahead, or "
            "order the streams with events and drop record_stream()."
        )
    elif Flag.CAPTURING in failure._flags:
        yield (
            f"{size} is idle, but nothing can be released during a graph capture or "
            "use_mem_pool. Call torch.cuda.empty_cache() before it, and capture the largest "
            "graph first."
        )
    else:
        yield (
            f"Only their owners can use the {size} that is idle in private pools. Delete graphs "
            "that are no longer replayed, or let graphs share a pool: torch.cuda.graph(pool=...)."
        )


def _outside_advice(failure: "OutOfMemory") -> str:
    outside = failure.breakdown["outside"]
    if failure.device == "cpu":
        return f"{format_size(outside)} is not in this process's tensors: see `top`."
    named = processes_named(failure._message)
    return (
        f"{format_size(outside)} is outside torch's allocator, where a CUDA context takes up to "
        f"about {format_size(USUAL_OUTSIDE_BYTES)}. `nvidia-smi` shows whether another process has "
        "it, such as a rank on the wrong device; if not, a library in this one does."
        + (f" The driver listed these processes: {', '.join(named)}." if named else "")
    )


def _tensor_advice(failure: "OutOfMemory") -> Iterator[str]:
    if failure.missing_bytes:
        yield (
            f"This request needs {format_size(failure.missing_bytes)} less to be alive, and later "
            "ones may need more."
        )
    if "category" in failure.groupings:
        yield from peaks.category_advice(failure._alive, failure.phase)
    for group in failure.by("line")[:1]:
        is_the_model = next(iter(group.categories), None) in ("parameter", "optimizer_state")
        may_leak = not group.key.startswith("(") and not is_the_model
        if may_leak and group.count >= _MANY_BLOCKS and group.bytes >= failure.alive_bytes / 2:
            yield (
                f"{group.count:,} blocks from {short_path(group.key)} hold "
                f"{format_size(group.bytes)}. If they pile up from step to step, "
                "torchmem.find_leaks() names what holds them."
            )


def _spill_advice(failure: "OutOfMemory", capacity: int) -> Iterator[str]:
    if failure.device == "cpu" or Flag.CAPTURING in failure._flags or not failure.missing_bytes:
        return
    spilled = (failure._figures.allocated or 0) - (failure._figures.reserved or capacity)
    overflow = failure.missing_bytes + max(spilled, 0)
    if overflow > _WORTH_SPILLING * capacity:
        return
    allowance = math.ceil(2 * overflow / 2**30)
    yield (
        f"With {format_size(overflow)} on the host, this request would have been served. "
        f'If such steps are rare, let them run slowly: torchmem.install(spill="{allowance} GiB").'
    )


def advice(failure: "OutOfMemory") -> Iterator[str]:
    diagnosis, cause = failure._diagnosis, failure.cause
    capacity = diagnosis.capacity or diagnosis.reserved
    if cause == "request":
        yield (
            "Check the shapes on that line for an unintended broadcast. If the size is meant, "
            "split the work into chunks."
        )
    elif cause == "unknown":
        yield (
            "The system may restrict overcommit or the number of mappings: see "
            "/proc/sys/vm/overcommit_memory and max_map_count."
            if failure.device == "cpu"
            else "Look for a limit such as set_per_process_memory_fraction(), or for another "
            "process whose use comes and goes."
        )
    elif cause == "other_processes":
        yield _outside_advice(failure)
    elif cause != "live_tensors":
        yield from _waste_advice(failure, cause)
    if cause == "live_tensors" or (cause != "request" and diagnosis.allocated >= capacity / 2):
        yield from _tensor_advice(failure)
    if cause == "live_tensors":
        yield from _spill_advice(failure, capacity)
    if cause in ("request", "unknown"):
        return
    for use in ("fragmentation", "streams", "graph_pools"):
        if use != cause and diagnosis.breakdown[use] > _WORTH_ADVICE * capacity:
            yield from _waste_advice(failure, use)
    if diagnosis.blamed_outside and cause != "other_processes":
        yield _outside_advice(failure)
    free = diagnosis.figures.free
    is_limited = diagnosis.is_at_limit or diagnosis.has_unstated_limit
    if is_limited and free is not None and free >= failure.requested_bytes:
        yield f"Raise the limit: the device itself had {format_size(free)} free."


def _breakdown(failure: "OutOfMemory") -> doc.Blocks:
    uses, names = failure.breakdown, _USES | {"outside": _outside_label(failure)}
    if failure._diagnosis.is_at_limit:  # Under a limit, the rest of the device does not matter.
        uses |= {"outside": 0, "free": failure._diagnosis.room or 0}
        names["free"] = "free, within the limit"
    uses = {use: size for use, size in uses.items() if size or use in ("live_tensors", "free")}
    parts = {use: (size, _USE_COLORS[use]) for use, size in uses.items()}
    request = [(failure.requested_bytes, charts.GROWTH)]
    bars = [(failure.device, list(parts.values())), ("request", request)]
    legend = {use.replace("_", " "): color for use, color in _USE_COLORS.items()}
    yield doc.Chart(lambda: charts.strips(bars, "The device's memory beside the request", legend))
    rows = [
        [doc.Size(size, parts=[parts[use]]), share(size, sum(uses.values()) or 1), names[use]]
        for use, size in uses.items()
    ]
    headers = ["Size", "Share", f"Memory of {failure.device}"]
    yield doc.Table(headers, rows, "rrl", bar_column=0, is_key=failure.fatal is not False)


def post_mortem(failure: "OutOfMemory") -> doc.Blocks:
    was_survived = failure.fatal is False
    yield doc.Finding(finding(failure), is_alarming=not was_survived)
    yield from map(doc.Note, failure.notes)
    if not was_survived:
        yield doc.Overview(
            tiles=[doc.Tile("Refused", doc.Size(failure.requested_bytes), is_alarming=True)]
        )
    yield from _breakdown(failure)
    if (use := failure.process_use) is not None:
        yield use.table(f"This process held {format_size(use.bytes)} of the device")
    if failure.alive_bytes:
        # If the program survived, a full peak report comes before this, so keep this short.
        shown = ["line"] if was_survived else [by for by in REPORTED if by in failure.groupings]
        title = f"Alive at that moment: {format_size(failure.alive_bytes)}"
        yield from group_tables(failure._alive, shown, title)
    yield doc.Advice(list(advice(failure)))
