"""Finds the failed request that matters in a trace."""

from typing import NamedTuple

from torchmem._base.devices import CPU, META, device_name
from torchmem._base.sizes import format_size
from torchmem._core import failures
from torchmem._trace.data import DeviceSummary, TraceData
from torchmem._trace.groups import IN_JSON
from torchmem._trace.oom.errors import is_about
from torchmem._trace.oom.figures import Figures, Flag
from torchmem._trace.oom.result import OutOfMemory
from torchmem._trace.peak import Peak


class _Failure(NamedTuple):
    event: int
    time: float
    later_allocations: int  # on its device
    device: int
    flags: int
    figures: list[int | None]
    origin: tuple[int, int, str | None, str]  # stack, module, op, phase


def _choose(
    data: TraceData, candidates: list[_Failure], message: str
) -> tuple[_Failure, bool | None]:
    """Returns the failure that ended the recording, or else the last, and whether it was fatal."""
    for failure in reversed(candidates):
        if is_about(message, failure.device, failure.figures[0] or 0):
            # If the program caught the error and went on allocating, something else ended it.
            recovered = data.metadata.get("out_of_memory_was_caught") and failure.later_allocations
            return failure, not recovered
    last = candidates[-1]
    return last, False if data.state == "complete" or last.later_allocations else None


def explain_library_failure(data: TraceData) -> str | None:
    """Explains a failure in CUDA, cuBLAS or NCCL. We know only its message, not its request."""
    if not (error := data.metadata.get("library_out_of_memory_error")):
        return None
    text = f'The program ended with "{error}": a request outside torch\'s allocator failed.'
    device = data.devices.get(data.default_device)
    if device is not None and device.device not in (CPU, META):
        reserved = format_size(max(device.peak_reserved_bytes, device.peak_bytes))
        text += (
            f" Libraries cannot use torch's cache, which reached {reserved} on "
            f"{device_name(device.device)}. torch.cuda.set_per_process_memory_fraction() leaves "
            "them room."
        )
    return f"{text} `nvidia-smi` shows whether another process has the memory."


def ended_by_unseen_failure(data: TraceData) -> bool:
    """Whether the error that ended the recording is about a request that the trace lacks."""
    message = str(data.metadata.get("out_of_memory_error") or "")
    if not message or data.metadata.get("out_of_memory_was_caught"):
        return False
    known = map(_Failure._make, failures.latest(data.core)[1])
    return not any(is_about(message, each.device, each.figures[0] or 0) for each in known)


def explain_unseen_failure(data: TraceData) -> str | None:
    if not ended_by_unseen_failure(data):
        return None
    dropped = "before the events that were kept, or " * bool(data.earlier)
    return (
        "The program ended with an out-of-memory error, but this trace has no post-mortem of it. "
        f"The request was probably made {dropped}in another process, such as a data loader's "
        "worker."
    )


def find_in_trace(data: TraceData) -> OutOfMemory | None:
    count, rows = failures.latest(data.core)
    if not rows:
        return None
    message = str(data.metadata.get("out_of_memory_error") or "")
    failure, fatal = _choose(data, list(map(_Failure._make, rows)), message)
    figures = Figures._make(failure.figures)
    stack, module, op, phase = failure.origin

    notes = []
    if fatal is None:
        notes.append(
            "The trace stops before anything else was allocated, so it does not show whether the "
            "program caught the error."
        )
    if fatal is not False and count > 1:
        others = "1 other request" if count == 2 else f"{count - 1:,} other requests"
        notes.append(f"{others} also failed during the recording.")
    if figures.pool_idle is None and figures.reserved != figures.allocated:
        notes.append(
            "The segments were not surveyed, as when requests fail very often, so any idle memory "
            "in CUDA graph pools counts as fragmentation here."
        )
    use = data.job[0] and data.job[0]._at_gpu_failure
    return OutOfMemory(
        device=device_name(failure.device),
        fatal=fatal,
        failure_count=count,
        time=failure.time,
        op=op,
        module=data.module_key(module),
        phase=phase,
        line=data.line(stack),
        stack=data.frames(stack),
        notes=tuple(notes),
        process_use=use if use and use.device == device_name(failure.device) else None,
        groupings=IN_JSON,
        _figures=figures,
        _flags=Flag(failure.flags),
        _find_alive=lambda: Peak(data, DeviceSummary(failure.device, 0, 0, 0, 0, failure.event, 0)),
        _feed=lambda engine: engine.feed(data.core, failure.event),
        _is_partial=bool(data.earlier),
        _message=message if fatal else "",
    )
