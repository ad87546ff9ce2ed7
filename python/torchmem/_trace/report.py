"""A peak in words: the finding, the evidence, and what to try."""

import collections
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING

from torchmem._base.frames import short_path
from torchmem._base.sizes import format_size
from torchmem._base.text import clipped, share
from torchmem._document import blocks as doc
from torchmem._document import charts, flame
from torchmem._trace import purposes
from torchmem._trace.groups import REPORTED, Alive, group_table, group_tables, telling_groupings
from torchmem._trace.idle import name_block
from torchmem._trace.remedies.what_if import compared
from torchmem._trace.views import timeline_of

if TYPE_CHECKING:
    from torchmem._trace.peak import Peak

_TENSORS_SHOWN = 6
_LONGEST_LABEL = 80
_WORTH_ADVICE = 0.2  # the share of the peak above which a category gets advice
_WORTH_A_NOTE = 0.03
_UNFUSED_ATTENTION = "aten::_scaled_dot_product_attention_math"
_WORTH_MENTIONING_BYTES = 64 << 20

_NOUNS = {
    "parameter": "parameters",
    "buffer": "buffers",
    "gradient": "gradients",
    "optimizer_state": "optimizer state",
    "activation": "activations",
    "temporary": "temporaries",
    "workspace": "library workspace",
    "other": "other tensors",
}
_ADVICE = {
    "activation": "checkpoint the largest modules, or split the batch into several passes.",
    "optimizer_state": "use an optimizer with smaller state, or shard the state across ranks.",
    "parameter": "use a lower precision, or shard them across ranks.",
    "gradient": "freeze what need not train, and call zero_grad() before the next forward pass.",
    "temporary": "split the work on the largest lines into chunks, or fuse it with torch.compile.",
    "other": "these belong to no model or optimizer. Delete those that are no longer needed.",
}
_NO_GRAD = (
    "Autograd was on, but backward never ran. If this is inference, `with torch.no_grad():` frees "
    "each activation after its last use."
)
# These follow the size, as in "Logits (1.0 GiB): ...".
_ADVICE_BY_PURPOSE = {
    purposes.WEIGHT_COPIES: "a smaller batch does not change these. Frozen weights need no copy if "
    "they have autocast's type: `model.to(torch.bfloat16)`.",
    purposes.CACHE: "it grows with the batch and the length, so lower either, or quantize it. "
    "Training needs none: `model.config.use_cache = False`.",
    purposes.LOGITS: "run the head and the loss on a few tokens at a time, or use a fused kernel "
    "such as Liger's.",
    purposes.LOADING: "these are second copies. Save the checkpoint in the type that you need, "
    "build the model on the meta device, and call `load_state_dict(torch.load(path, mmap=True), "
    "assign=True)`.",
}
_UNFUSED_ON_META = (
    "Attention ran unfused, and holds {}. On the meta device it always does, though a real device "
    "often has a fused kernel. FakeTensorMode follows a device's choice."
)
_NO_OPS = (
    "Recorded without ops. The sizes are exact, but forward ops and labels are missing, a few "
    "blocks may have a neighbouring line or category, and the advice has no prices."
)
_HOW_RECORDED = "Recorded with tensors=True, which costs time but changes no allocation."
_OPTIMIZER_TEMPORARIES = "pass fused=True or foreach=False to the optimizer."


def place(op: str | None, module: str | None, line: str | None) -> str:
    parts = [op, module and f"in {module}", line and f"at {short_path(line)}"]
    return " ".join(filter(None, parts))


def finding(peak: "Peak") -> str:
    if peak.bytes == 0:
        return f"This process used no tensor memory on {peak.device}."
    sentence = f"Peak on {peak.device}: {format_size(peak.bytes)}"
    start = "the window" if peak._data.is_window else "recording"
    if peak.phase is None:
        sentence += f", all of it alive before {start} began."
    else:
        where = place(peak.op, peak.module, peak.line)
        phase = "the optimizer" if peak.phase == "optimizer" else peak.phase
        phase += f' of "{clipped(peak.label, _LONGEST_LABEL)}"' if peak.label else ""
        sentence += f", reached in {phase}" + (f" ({where})." if where else ".")
    largest = peak.by("category")[0]
    sentence += f" The largest part is {_NOUNS[largest.key]}, {share(largest.bytes, peak.bytes)}."
    if peak.phase is not None and peak.start_bytes:
        sentence += f" {format_size(peak.start_bytes)} was alive when {start} began."
    if peak.max_spilled_bytes:
        size = format_size(peak.max_spilled_bytes)
        sentence += f" The device was full, so {size} spilled to the host."
    return sentence


def category_advice(
    alive: Alive,
    phase: str | None,
    categories: Container[str] = _ADVICE,
    *,
    has_purposes: bool = False,
) -> Iterator[str]:
    """Advice with no price."""
    named = collections.Counter[str]()
    for group in alive.by("purpose") if has_purposes else ():
        if group.bytes >= _WORTH_ADVICE * alive.bytes and group.key in _ADVICE_BY_PURPOSE:
            named.update(group.categories)
            size, remedy = format_size(group.bytes), _ADVICE_BY_PURPOSE[group.key]
            yield f"{group.key.capitalize()} ({size}): {remedy}"
    for group in alive.by("category"):
        unnamed_bytes = group.bytes - named[group.key]
        if unnamed_bytes >= _WORTH_ADVICE * alive.bytes and group.key in categories:
            in_optimizer = group.key == "temporary" and phase == "optimizer"
            remedy = _OPTIMIZER_TEMPORARIES if in_optimizer else _ADVICE[group.key]
            yield f"{_NOUNS[group.key].capitalize()} ({format_size(group.bytes)}): {remedy}"


def _remarks(peak: "Peak") -> Iterator[str]:
    """What a trace cannot price stays out of a list of priced remedies."""
    if (priced := peak._priced) is None:
        return
    _, traits = priced
    sizes = {group.key: group.bytes for group in peak.by("category")}
    holds_activations = sizes.get("activation", 0) >= _WORTH_ADVICE * peak.bytes
    if traits.has_graph and not traits.has_backward and holds_activations:
        yield _NO_GRAD
    categories = ["other", *["parameter"] * (sizes.get("parameter", 0) >= peak.bytes / 2)]
    yield from category_advice(peak, peak.phase, categories, has_purposes=True)


def advice(peak: "Peak") -> Iterator[str]:
    if peak._priced is None:
        yield from category_advice(peak, peak.phase, has_purposes=True)
    yield from (remedy.tip(peak.bytes) for remedy in peak.remedies)
    if peak._data.has_details:
        yield from peak.idle.advice()
    yield from _allocator_advice(peak)


def _allocator_advice(peak: "Peak") -> Iterator[str]:
    def is_worth_it(size: int) -> bool:
        return theirs - size >= max(_WORTH_MENTIONING_BYTES, theirs / 10)

    theirs = peak.max_reserved_bytes
    if not is_worth_it(peak.bytes) or peak.device == "cpu":
        return
    sentence = f"The allocator reserved {format_size(theirs)}"
    if (ours := peak._reserved_by_ours) is None:
        yield (
            f"{sentence}, which is {format_size(theirs - peak.bytes)} more than the peak. "
            "torchmem's allocator may waste less: `torchmem.install()`"
        )
    elif is_worth_it(ours):
        yield (
            f"{sentence}. torchmem's would reserve {compared(ours, theirs)}, for a little time "
            "while it grows. `torchmem.install()`"
        )


def _meta_notes(peak: "Peak") -> doc.Blocks:
    attention = "aten::scaled_dot_product_attention"
    size = sum(group.bytes for group in peak.by("op") if group.key == attention)
    if size >= _WORTH_A_NOTE * peak.bytes and peak._data.core.has_name(_UNFUSED_ATTENTION):
        yield doc.Note(_UNFUSED_ON_META.format(format_size(size)))


def _tensor_blocks(peak: "Peak") -> doc.Blocks:
    largest = peak.allocations[:_TENSORS_SHOWN]
    rows = [[doc.Size(block.size), *name_block(block), block.category] for block in largest]
    headers, caption = (
        ["Size", "Largest tensors", "Shape", "Category"],
        "The largest tensors at the peak",
    )
    yield doc.Table(headers, rows, "rlll", caption=caption, bar_column=0)
    yield doc.Details("Idle tensors", [*peak.idle._evidence(), doc.Remark(_HOW_RECORDED)])


def _inside_largest_line(peak: "Peak") -> doc.Blocks:
    """A line such as `trainer.train()` holds everything, and so explains nothing."""
    largest = peak.by("line")[0]
    inside = peak._moment.inside(largest.key) if largest.bytes >= peak.bytes / 2 else []
    if sum(group.bytes for group in inside) >= largest.bytes / 2:
        title = f"Inside {short_path(largest.key)}:"
        yield group_table(inside, peak.bytes, "line", title, is_narrow=True)


def timeline_chart(peak: "Peak") -> doc.Chart:
    return doc.Chart(lambda: charts.memory_over_time(timeline_of(peak._data, peak.device)))


def peak_blocks(peak: "Peak") -> doc.Blocks:
    yield doc.Finding(finding(peak))
    if peak.bytes:
        yield from _meta_notes(peak) if peak.device == "meta" else ()
        yield timeline_chart(peak)
        yield from group_tables(peak, REPORTED)
        yield from _inside_largest_line(peak)
        yield from group_tables(peak, telling := telling_groupings(peak))
        yield doc.Extra(group_tables(peak, [] if "op" in telling else ["op"]))
        yield doc.Flame(
            lambda: flame.of_stacks(peak._moment.stacks()), f"The peak on {peak.device}"
        )
        if peak._data.has_details:
            yield from _tensor_blocks(peak)
    yield from map(doc.Remark, _remarks(peak))
    if peak._data.metadata.get("lacks_ops"):
        yield doc.Remark(_NO_OPS)
    yield doc.Advice(list(advice(peak)))
