"""Joins the verdicts of a job's processes into one. The job is steady only if all of them are."""

import dataclasses
from collections.abc import Iterable, Sequence

from torchmem._base.sizes import format_size
from torchmem._trace.host import Host, ProcessGroup
from torchmem._trace.verdict import SECONDS, Growth, GrowthSite

_LEAST_GAIN_BYTES = 16 << 20
_LEAST_SECONDS = 1.0
_ADVICE = (
    "Look into it with a tool for that program, or run it on this Python, with torch imported."
)


def _from_outside(group: ProcessGroup, times: Sequence[float]) -> Growth:
    """Judges children by their size alone. The first part of a life is spent starting up."""
    life = [(time, size) for time, size in zip(times, group.bytes_over_time, strict=True) if size]
    seconds = life[-1][0] - life[0][0] if life else 0.0
    steady = Growth(SECONDS, round(seconds), seconds)
    if len(life) < 4:
        return steady
    cuts = [len(life) * quarter // 4 for quarter in range(5)]
    highs = [max(size for _, size in life[:end]) for end in cuts[1:]]
    gain = highs[3] - highs[1]
    if gain < max(_LEAST_GAIN_BYTES, highs[3] // 10):
        return steady
    if seconds >= _LEAST_SECONDS and min(highs[2] - highs[1], highs[3] - highs[2]) >= gain / 3:
        holder, rate = f"the process `{group.name}`", round(2 * gain / seconds)
        site = GrowthSite(
            memory="process",
            bytes=gain,
            bytes_per_step=rate,
            per="second",
            holder=holder,
            advice=_ADVICE,
        )
        return dataclasses.replace(steady, sites=[site])
    doubt = f"It grew by {format_size(gain)} in the second half of its life, unevenly or briefly."
    return dataclasses.replace(steady, doubts=[doubt])


def _of_group(group: ProcessGroup, times: Sequence[float]) -> Growth:
    told = group.growth
    if told is not None and told.is_judged:
        return told
    if told is not None and told.unit != SECONDS:
        return dataclasses.replace(told, is_judged=True, doubts=[told.reason or ""])
    outside = _from_outside(group, times)
    if told is not None and outside.sites:  # Importing torch looks like that too.
        return dataclasses.replace(outside, sites=[], doubts=["It did not run for long enough."])
    return outside


def joined(own: Growth, others: Sequence[tuple[str, Growth]]) -> Growth:
    """Each of the other verdicts comes with its process's name."""
    parts = [own, *(growth for _, growth in others)]
    stepped = [one for one in parts if one.unit != SECONDS and one.is_judged]
    leader = max(stepped, key=lambda one: one.bytes_per_step, default=own)
    sites, doubts, notes = list(own.sites), list(own.doubts), list(own.notes)
    for name, growth in others:
        sites += [dataclasses.replace(one, process=one.process or name) for one in growth.sites]
        doubts += [f"In {name}: {doubt}" for doubt in growth.doubts]
        notes += [f"In {name}: {note}" for note in growth.notes]
    if stepped:
        seconds = leader.seconds / max(leader.steps, 1)
        sites = [one.scaled(seconds, "step") if one.per == "second" else one for one in sites]
    elif sites and not own.is_judged:
        leader = max(parts, key=lambda one: one.bytes_per_step)
    if stepped and not own.is_judged and own.unit != SECONDS:
        doubts.append(own.reason or "")
    sites.sort(key=lambda site: -site.bytes_per_step)
    return dataclasses.replace(leader, sites=sites, notes=notes, doubts=doubts)


def of_job(own: Growth, host: Host | None) -> Growth:
    groups = host.processes if host is not None else []
    return joined(own, [(one.name, _of_group(one, host.times)) for one in groups if host])


def _seconds_to_fill(growth: Growth, sites: Iterable[GrowthSite], room_bytes: int) -> float | None:
    """A bounded container counts if it would not fit."""
    steps_a_second = growth.steps / growth.seconds if growth.seconds > 0 else 0
    rate = sum(
        site.bytes_per_step * (steps_a_second if site.per == "step" else 1)
        for site in sites
        if site.limit is None or site.limit.bytes - site.bytes > room_bytes
    )
    return room_bytes / rate if rate >= 1 else None


def seconds_to_limit(growth: Growth, host: Host) -> float | None:
    """How long the host's free memory lasts."""
    sites = [one for one in growth.sites if one.device == "cpu" and one.memory != "copied pages"]
    return _seconds_to_fill(growth, sites, host.available_bytes)


def seconds_to_gpu_limits(growth: Growth) -> dict[str, float]:
    """How long the free memory lasts on each GPU where something grows."""
    waits = {}
    for device in {site.device for site in growth.sites if site.room_bytes is not None}:
        sites = [site for site in growth.sites if site.device == device]
        room_bytes = min(site.room_bytes for site in sites if site.room_bytes is not None)
        if (wait := _seconds_to_fill(growth, sites, room_bytes)) is not None:
            waits[device] = wait
    return waits
