"""Growth that belongs to no live allocation: free heap, pages copied on write, and the unknown."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from torchmem._base.devices import CPU
from torchmem._base.sizes import format_size
from torchmem._core import heap_samples
from torchmem._hooks import heap
from torchmem._hooks.watch import Block
from torchmem._leaks import sites, trend
from torchmem._leaks.paths import UNKNOWN
from torchmem._leaks.roots import Tier
from torchmem._leaks.search import Search
from torchmem._leaks.series import Readings
from torchmem._leaks.sites import Place, Site

_FEWEST_READINGS = 12
_LEAST_GAIN_BYTES = 12 << 20
_LEAST_UNEVEN_GAIN_BYTES = 64 << 20
_LEAST_COPIED_BYTES = 16 << 20


def _gains(readings: Readings) -> list[int]:
    """How far the unexplained bytes' floor rose from each quarter of the run to the next."""
    values = readings.unexplained_bytes
    if len(values) < _FEWEST_READINGS:
        return [0]
    cuts = [len(values) * quarter // 4 for quarter in range(5)]
    floors = [min(values[start:end]) for start, end in itertools.pairwise(cuts)]
    return [after - before for before, after in itertools.pairwise(floors)]


def is_creeping(readings: Readings) -> bool:
    return min(_gains(readings)) >= _LEAST_GAIN_BYTES // 24


def judge_rest(readings: Readings, found: Sequence[Site]) -> Site | str | None:
    """A site if resident memory grows beyond what `found` explains, or a doubt if it may.

    A healthy heap also creeps up for a while, as blocks of new sizes fragment it. So free heap
    must grow by much, and either evenly or from its usual cause: small blocks that stay. Even with
    that cause it must keep rising, since one jump beside a small leak is no part of the leak.
    """
    gains, resident = _gains(readings), readings.resident_bytes[-1]
    total, steps = sum(gains), readings.tensors.stride * readings.tensors.length * 3 // 4
    on_host = [site for site in found if site.device == "cpu"]
    if total < max(_LEAST_GAIN_BYTES, steps * sum(site.bytes_per_step for site in on_host) / 2):
        return None
    is_large = total >= max(_LEAST_UNEVEN_GAIN_BYTES, resident // 8)
    cause = max(on_host, key=lambda site: site.count, default=None)
    keeps_rising = min(gains[-2:]) >= total / 10
    is_plain = is_large and ((cause is not None and keeps_rising) or min(gains) >= max(gains) / 2)
    is_free_heap = heap_samples.free_bytes() - readings.first_free_bytes >= total // 2
    if not is_plain and (is_free_heap or not trend.is_even(gains)):
        if gains[-1] < max(_LEAST_GAIN_BYTES, resident // 25):
            return None
        return (
            f"Resident memory rose by {format_size(total)} that no live allocation explains. It "
            "may be the heap settling. More steps would tell."
        )
    if cause is None or not is_free_heap:
        cause = sites.make_site(Place(CPU, None, None), [], [UNKNOWN])
    return dataclasses.replace(
        cause,
        memory="free heap" if is_free_heap else "unexplained",
        bytes=total,
        bytes_per_step=total // steps,
        nodes_per_step=0,
        limit=None,
    )


class CopiedPages:
    """Follows which lines' objects forked children copy, as they do by merely reading them."""

    def __init__(self) -> None:
        self._next_step = 0
        self._lowest: tuple[int, collections.Counter[Place]] | None = None  # a step, and its bytes
        self.sites: dict[Place, Site] = {}

    def check(self, step: int) -> None:
        """Call it where a search may run. It looks ever less often."""
        if step < self._next_step or (rows := heap_samples.copied_by_forks()) is None:
            return
        self._next_step = step + step // 5 + 1
        places = sites.by_place(heap.as_blocks(rows))
        sizes = collections.Counter({key: sites.total_size(some) for key, some in places.items()})
        if self._lowest is None or sizes.total() < self._lowest[1].total():  # Workers were renewed.
            self._lowest = step, sizes
        first_step, first_sizes = self._lowest
        for place, gain in (sizes - first_sizes).items():
            if gain >= _LEAST_COPIED_BYTES:
                self._keep(place, places[place], gain // (step - first_step))

    def _keep(self, place: Place, blocks: list[Block], rate: int) -> None:
        known = self.sites.get(place)
        if known is None:
            with Search(bounded=True, finds_samples=True) as search:
                # Walking the libraries' objects too would make this process copy their pages.
                held = [
                    block for block in blocks if search.tier(block.address, Tier.USER) is not None
                ]
                paths = sites.find_holders(search, held).paths if held else [UNKNOWN]
            known = sites.make_site(place, [], paths)
        if (size := sites.total_size(blocks)) > known.bytes:
            self.sites[place] = dataclasses.replace(
                known, memory="copied pages", bytes=size, bytes_per_step=rate
            )
