"""Small, valid files of every kind, as this torchmem writes them."""

import contextlib
import gzip
import pickle
from pathlib import Path

import torch
import torchmem
from containers import read_container, write_container
from support import DATA


def _train():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()


def _fail_to_allocate():
    kept = torch.ones(100)
    torch.empty(kept.numel() << 50, dtype=torch.uint8)


def _write_keyframe(path):
    """The opening of a window that answers for the whole run. Its events would be too many."""
    recording = torchmem.record()
    recording._log.keep_last(0, True)
    with recording as trace:
        _train()
        with contextlib.suppress(RuntimeError):
            _fail_to_allocate()
        while trace.window is None:
            for _ in range(1000):
                torch.empty(1)
    trace.save(path)
    kind, chunks = read_container(path)
    first_events = [type_ for type_, _ in chunks].index(b"EVTS")
    write_container(path, kind, chunks[: first_events + 1])


def write_traces(directory: Path):
    with torchmem.record(path=directory / "training"):
        _train()
    with torchmem.record(path=directory / "tensors", tensors=True):
        _train()
    with torchmem.record(path=directory / "values", tensors=True):
        torch.cat([torch.ones(2, 2).t(), torch.eye(2) * 2j]).to("cpu").to_sparse()
    with contextlib.suppress(RuntimeError), torchmem.record(path=directory / "failure"):
        _fail_to_allocate()
    _write_keyframe(directory / "keyframe")
    (directory / "version-1").write_bytes((DATA / "trace-v1.tmem").read_bytes())
    (directory / "version-2").write_bytes((DATA / "trace-v2.tmem").read_bytes())
    (directory / "gpu").write_bytes((DATA / "trace-gpu-v2.tmem").read_bytes())
    (directory / "job").write_bytes((DATA / "trace-job-v2.tmem").read_bytes())


def write_runs(directory: Path):
    where = {"bundle_dir": directory / "bundle", "rank": 0, "world_size": 1}
    with torchmem.MemoryRecorder(devices="cpu", **where) as recorder:
        kept = []
        for label in "abc":
            recorder.record_point(label, metadata={"step": len(kept)})
            kept = [*kept[1:], torch.ones(64) * 2]
    (directory / "bundle/run.torchmem").rename(directory / "run")
    (directory / "bundle").rmdir()
    for name, raw in _torch_snapshots().items():
        torchmem.MemoryProbeSnapshot.from_torch(raw).save(directory / name)
    for name in ("run-v1", "snapshot-v1"):
        (directory / name).write_bytes((DATA / f"{name}.torchmem").read_bytes())


def _torch_snapshots():
    found = {}
    for path in sorted((DATA / "torch_snapshots").glob("*-0[2-5]-*.gz")):
        found[path.name.partition(".")[0]] = pickle.loads(gzip.decompress(path.read_bytes()))
    out_of_memory = {"action": "oom", "size": 1 << 40, "device_free": 1 << 30, "stream": 0}
    found["default-05-graph-pool"]["device_traces"][0].append(out_of_memory)
    return found


def write_pickles(directory: Path):
    for index, (name, raw) in enumerate(_torch_snapshots().items()):
        (directory / name).write_bytes(pickle.dumps(raw, index % (pickle.HIGHEST_PROTOCOL + 1)))
    plain = [{1, 2.5}, frozenset(), b"x", bytearray(2), 1 << 70, -1, "\N{SNOWMAN}\n", (None,) * 4]
    for protocol in (0, 2, 5):
        raw = {"segments": [], "allocator_settings": {"plain": plain}}
        (directory / f"plain-{protocol}").write_bytes(pickle.dumps(raw, protocol))


def write_texts(directory: Path):
    (directory / "plain").write_text("a 512 0\na 30000000 7\nf 0\na 0 0\nf 1\na 90000000 0\n")
    (directory / "windows").write_bytes(b"\xef\xbb\xbf# note\r\n\r\na\t3000000000 1 \r\nf 0")


WRITERS = {"trace": write_traces, "run": write_runs, "pickle": write_pickles, "text": write_texts}
