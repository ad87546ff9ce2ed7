"""Pages move between streams, and traces hold what a replay needs to know about streams."""

import pytest
import torch
import torchmem
from cuda_helpers import MIB, empty, kept_busy
from torchmem._predict.replay import replay


def take_turns():
    for _ in range(10):
        with torch.cuda.stream(torch.cuda.Stream()):
            empty(100 * MIB)
            empty(1)
        torch.cuda.synchronize()
    return torch.cuda.max_memory_reserved() // MIB


def test_streams_that_take_turns_share_their_memory(on_either):
    assert on_either(take_turns) <= 100 + 10 * 2
    assert on_either(take_turns, env={"TORCHMEM_DISABLE_SEAMS": "lending"}) >= 1000


def ask_while_a_bystander_works():
    """The bystander never allocates, and nobody tells the allocator what it reads."""
    owner, borrower, bystander = (
        torch.cuda.Stream(),
        torch.cuda.Stream(),
        torch.cuda.Stream(priority=-1),
    )
    with torch.cuda.stream(owner):
        block = empty(100 * MIB)
    with kept_busy(bystander):
        del block
        with torch.cuda.stream(owner):
            empty(1)
        with torch.cuda.stream(borrower):
            kept = [empty(40 * MIB)]
        reserved = torch.cuda.memory_reserved()
    with torch.cuda.stream(borrower):
        kept.append(empty(40 * MIB))
    return reserved // MIB, torch.cuda.memory_reserved() // MIB


def test_nothing_is_lent_while_any_stream_may_read_it(on_either):
    assert on_either(ask_while_a_bystander_works) == [140, 140]


def record_and_replay():
    side, pool = torch.cuda.Stream(), torch.cuda.MemPool()
    torch.cuda.reset_peak_memory_stats()
    with torchmem.record() as trace:
        with torch.cuda.use_mem_pool(pool):
            empty(30 * MIB)
        with torch.cuda.stream(side):
            batch = empty(40 * MIB - 1000)
        batch.record_stream(torch.cuda.current_stream())
        small = empty(1001)
        del batch, small
        with torch.cuda.stream(side):
            empty(20 * MIB)
        torch.cuda.empty_cache()
        empty(38 * MIB)
    result = replay(trace)
    assert result.peak_requested == 40 * MIB + 1
    # The pool keeps its 30 MiB, and the batch is still in use when the next one arrives.
    return result.streams, result.pools, result.peak_reserved // MIB


@pytest.mark.parametrize("install", [False, True])
def test_a_replay_follows_streams_pools_sizes_and_emptying(on_either, install):
    assert on_either(record_and_replay, install=install) == [2, 1, 30 + 40 + 2 + 20]
