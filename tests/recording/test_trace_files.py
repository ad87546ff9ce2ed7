"""Saved traces: whole when they are whole, and honest when they are not."""

import os
import random
import signal
import sys

import pytest
import torch
import torchmem
from recording_support import made, mlp
from support import DATA, run, run_python
from torchmem._predict.replay import replay


def everything(trace):
    ops = [(o.name, o.module, o.phase, o.thread, o.peak_bytes, o.line) for o in trace.ops]
    blocks = [(a.address, a.size, a.op, a.stack, a.category, a.freed) for a in trace.allocations]
    return ops, blocks, trace.to_dict(), str(trace)


@pytest.fixture
def recorded(tmp_path):
    model = mlp("cpu")
    with torchmem.record(model, path=tmp_path / "streamed") as trace:
        for _ in range(60):
            model(torch.ones(8, 64)).sum().backward()
    return trace, tmp_path / "streamed"


def test_streamed_and_saved_files_equal_the_trace(recorded, tmp_path):
    trace, streamed = recorded
    trace.save(tmp_path / "saved")
    torchmem.load(streamed).save(streamed)
    for path in (streamed, tmp_path / "saved"):
        assert everything(torchmem.load(path)) == everything(trace)


def test_a_cut_or_flipped_file_gives_a_marked_prefix_or_an_error(recorded, tmp_path):
    trace, path = recorded
    whole, sizes = path.read_bytes(), [a.size for a in trace.allocations]
    places, partial = random.Random(0), 0
    for round_ in range(60):
        at = places.randrange(len(whole)) if round_ > 1 else len(whole) - 1
        flipped = whole[:at] + bytes([whole[at] ^ 1 << round_ % 8]) + whole[at + 1 :]
        (tmp_path / "bad").write_bytes(whole[:at] if round_ % 2 else flipped)
        try:
            loaded = torchmem.load(tmp_path / "bad")
        except torchmem.FileFormatError as error:
            assert str(tmp_path / "bad") in str(error)
            continue
        partial += 1
        assert not loaded.complete and "incomplete" in str(loaded)
        assert [a.size for a in loaded.allocations] == sizes[: len(loaded.allocations)]
        loaded.save(tmp_path / "copy")
        assert not torchmem.load(tmp_path / "copy").complete
    assert partial >= 2


def test_a_large_recording_is_read_back_from_its_file(tmp_path):
    x = torch.ones(4)
    with torchmem.record(path=tmp_path / "large") as trace:
        for _ in range(150_000):
            x + x
        torch.empty(1 << 20)
    assert os.path.getsize(tmp_path / "large") > 3 << 20
    os.remove(tmp_path / "large")
    assert (len(trace.ops), trace.peak("cpu").op) == (150_001, "aten::empty")


def test_a_killed_program_leaves_all_but_its_last_second(tmp_path):
    source = f"""
        import os, signal, time, torch, torchmem
        with torchmem.record(path={str(tmp_path / "killed")!r}):
            torch.empty(123456)
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(source, check=False).returncode == -signal.SIGKILL
    trace = torchmem.load(tmp_path / "killed")
    assert not trace.complete and trace.peak("cpu").bytes == 4 * 123456


@pytest.mark.parametrize("path", ["/dev/full", "/no/such/directory/trace"])
def test_an_unwritable_path_costs_only_a_warning(path):
    with (
        pytest.warns(torchmem.TorchmemWarning, match="could not write"),
        torchmem.record(path=path) as trace,
    ):
        torch.empty(1000)
    assert [allocation.size for allocation in made(trace, "cpu")] == [4000]
    with pytest.raises(OSError):
        trace.save(path)


def test_a_full_disk_keeps_the_older_file_and_the_trace(recorded):
    _, path = recorded
    good = path.read_bytes()
    run_python(f"""
        import resource, pytest, torch, torchmem
        torchmem.record
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.warns(torchmem.TorchmemWarning, match="File too large"):
            with torchmem.record(path={str(path)!r}) as trace:
                for _ in range(20_000):
                    torch.empty(1)
        assert trace.complete and len(trace.ops) == 20_000
        with pytest.raises(OSError):
            trace.save({str(path)!r})
    """)
    assert path.read_bytes() == good and os.listdir(path.parent) == [path.name]


def test_format_version_1_still_opens_and_needs_no_torch():
    source = f"""
import sys, torchmem
trace = torchmem.load({str(DATA / "trace-v1.tmem")!r})
peak = trace.peak()
print(trace.complete, len(trace.ops), peak.bytes, peak.phase, peak.module, peak.line)
print({{group.key: group.bytes for group in peak.by("category")}}["parameter"])
assert [(group.key, group.bytes) for group in peak.by("kind")] == [("allocated", peak.bytes)]
assert str(trace) and "torch" not in sys.modules
"""
    assert run(sys.executable, "-c", source).stdout.split("\n")[:2] == [
        "True 492 2166808 backward 1 sample.py:5",
        "132352",
    ]


def test_format_version_2_still_opens():
    peak = torchmem.load(DATA / "trace-v2.tmem").peak()
    assert [(group.key, group.bytes, group.resident_bytes) for group in peak.by("kind")] == [
        ("mapped", 1 << 18, 1 << 18),
        ("numpy", 1 << 17, None),
        ("shared", 1 << 16, None),
        ("allocated", 1 << 15, None),
        ("external", 1 << 14, None),
    ]


def test_format_version_2_keeps_a_gpus_requests():
    trace = torchmem.load(DATA / "trace-gpu-v2.tmem")
    result = replay(trace)
    assert (result.streams, result.pools, result.peak_requested) == (2, 1, 12 * ((20 << 20) + 1))
    assert trace.peak().max_spilled_bytes == 74 << 20


def test_a_trace_from_aarch64_opens_anywhere():
    """The other samples were written on x86-64. These figures are those that its writer saw."""
    trace = torchmem.load(DATA / "trace-aarch64-v2.tmem")
    assert (trace.complete, trace.peak().bytes, len(trace.ops)) == (True, 49416, 56)
    assert trace.duration == pytest.approx(0.196771278)
    assert next(op for op in trace.ops if op.name == "aten::linear").inputs[0].sizes == [32, 64]
