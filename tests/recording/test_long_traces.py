"""Traces that are bounded, read in pieces or asked while they grow, against plain ones."""

import contextlib
import random
import signal

import pytest
import torch
import torchmem
from support import run_python

GROUPINGS = ("category", "module", "line", "op")


def churn(count, seed=0):
    rng, kept = random.Random(seed), [None] * 50
    for _ in range(count):
        kept[rng.randrange(len(kept))] = torch.empty(rng.randrange(1, 5000), dtype=torch.uint8)
    return kept


def bounded(**options):
    """What `torchmem run` records, with the smallest window."""
    recording = torchmem.record(**options)
    recording._log.keep_last(0, True)
    return recording


def describe(peak):
    blocks = sorted(
        (each.address, each.size, each.category, each.label, each.line, each.existed)
        for each in peak.allocations
    )
    totals = peak.bytes, peak.start_bytes, peak.end_bytes, peak.op, peak.module, peak.line
    return totals, blocks, [peak.by(grouping) for grouping in GROUPINGS]


@pytest.mark.parametrize("tallest_step", [0, 2, 5])
def test_a_bounded_trace_has_the_peak_of_the_whole_run(tmp_path, tallest_step):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    optimizer = torch.optim.Adam(model.parameters())
    with torchmem.record() as full, bounded(path=tmp_path / "t") as small:
        for step in range(6):
            churn(4000, step)
            model(torch.ones(4096 if step == tallest_step else 4, 64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    for trace in (small, torchmem.load(tmp_path / "t")):
        assert len(trace.ops) < len(full.ops) / 2
        assert describe(trace.peak("cpu")) == describe(full.peak("cpu"))
        assert trace.peak("cpu").time == pytest.approx(full.peak("cpu").time, abs=0.5)
        for count in ("op_count", "allocation_count"):
            assert trace.to_dict()[count] == full.to_dict()[count]
    torchmem.save_html(small, tmp_path / "page.html")
    assert "timeline covers only" in (tmp_path / "page.html").read_text()


def test_a_bounded_trace_explains_a_failure_from_before_its_window():
    with torchmem.record() as full, bounded() as small:
        kept = churn(100)
        with contextlib.suppress(RuntimeError):
            torch.empty(1 << 50, dtype=torch.uint8)
        del kept
        churn(20_000)
    expected, found = full.out_of_memory, small.out_of_memory
    assert small.window is not None
    assert (found.requested_bytes, found.line) == (1 << 50, expected.line)
    assert found.alive_bytes == expected.alive_bytes and found.by("line") == expected.by("line")


def test_a_category_that_is_learnt_much_later_applies_from_the_start():
    model = torch.nn.Identity()
    with torchmem.record(stacks=False) as trace:
        weight = torch.ones(12345)
        for _ in range(600_000):  # Further than a reader looks ahead.
            torch.empty(1)
        model.weight = torch.nn.Parameter(weight)
        model(weight)
    found = next(each for each in trace.allocations if each.address == weight.data_ptr())
    assert (found.category, found.label) == ("parameter", "weight")


@pytest.mark.parametrize("start", [torchmem.record, bounded])
def test_the_peak_so_far_follows_the_program(start):
    rng, kept, highest = random.Random(1), [], 0
    with start() as trace:
        for _ in range(300):
            kept.append(torch.empty(rng.randrange(1, 1 << 16), dtype=torch.uint8))
            highest = max(highest, sum(each.nbytes for each in kept))
            if rng.random() < 0.45:
                kept.pop(rng.randrange(len(kept)))
            for _ in range(100):
                torch.empty(0)
            peak = trace.peak("cpu")
            assert peak.bytes - peak.start_bytes == highest
            assert sum(group.bytes for group in peak.by("line")) == peak.bytes


def test_a_signal_handler_may_ask_in_the_middle_of_a_question():
    answers = []

    def ask(*_):
        answers.append(trace.peak("cpu").bytes)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.0005 * (len(answers) < 50))

    previous = signal.signal(signal.SIGVTALRM, ask)
    with torchmem.record() as trace:
        torch.empty(1000)
        ask()
        while len(answers) < 50:
            trace.peak("cpu")
    signal.signal(signal.SIGVTALRM, previous)
    assert set(answers) == {trace.peak("cpu").start_bytes + 4000}


def test_labels_and_stacks_that_never_repeat_stop_growing():
    """It fills the process's tables, so it has a process of its own."""
    run_python("""
        import os, torch, torchmem

        def descend(path, depth):
            if depth == 0:
                return torch.empty(1 << 22 if path == 1 else 1)
            if path & 1:
                return descend(path >> 1, depth - 1)
            return descend(path >> 1, depth - 1)

        def resident_bytes():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        def work(steps):
            for step in steps:
                with torch.profiler.record_function(f"step {step} " + "." * 100):
                    descend(step, 18)

        with torchmem.record(flight_recorder="256 KiB") as trace:
            work(range(30_000))
            before = resident_bytes()
            work(range(30_000, 100_000))
            assert resident_bytes() - before < 4 << 20, resident_bytes() - before
            descend(1 << 18 | 54321, 18)
        assert "(other labels)" in {op.name for op in trace.ops}
        assert trace.peak("cpu").line.endswith(":6"), trace.peak("cpu").line
    """)


def test_every_verb_reads_a_file_that_is_larger_than_its_memory(tmp_path):
    model, path = torch.nn.Identity(), tmp_path / "long"
    with torchmem.record(model, path=path, stacks=False):
        tensor = torch.ones(2, 2)
        while path.stat().st_size < 48 << 20:
            for _ in range(1000):
                model(tensor.t().t().t() + 1)
    source = f"""
        import os, re, sys
        from torchmem._cli import main

        def high_water():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

        def use(path):
            for words in (["report"], ["diff", path], ["replay"], ["report", "--html", os.devnull],
                          ["export", "--to", "memory-viz"]):
                output = [os.devnull] * (words[0] == "export")
                assert main([*words, path, *output]) == 0, words

        use({str(tmp_path / "short")!r})
        before = high_water()
        use({str(path)!r})
        assert high_water() - before < 40 << 20, high_water() - before
    """
    with torchmem.record(path=tmp_path / "short"):
        churn(10)
    # By default glibc moves this threshold as it goes, which adds 9 MiB to some runs by chance.
    run_python(source, env={"MALLOC_MMAP_THRESHOLD_": str(128 << 10)})
    path.unlink()
