"""What recording costs, beside torch's own tools in the same process.

python benchmarks/recording.py [op] [memory] [report] [counters] [gpt2]
"""

import contextlib
import os
import statistics
import sys
import tempfile
import time

import torch
import torchmem
from torch.distributed._tools import MemoryTracker, MemTracker
from torchmem._hooks import switches


@contextlib.contextmanager
def torch_memory_tracker(model):
    tracker = MemoryTracker()
    tracker.start_monitor(model)
    yield
    tracker.stop()


@contextlib.contextmanager
def torch_history():
    torch.cuda.memory._record_memory_history(max_entries=100_000)
    yield
    torch.cuda.memory._record_memory_history(None)


@contextlib.contextmanager
def idle_callback():
    """The least that any observer of ops costs: torch calls ours, which returns at once."""
    switches.hold("ops")
    yield
    switches.release("ops")


def tools(model):
    """Each tool as a function that returns its context manager."""

    def mem_tracker():
        tracker = MemTracker()
        tracker.track_external(model)
        return tracker

    found = {
        "torchmem.record": torchmem.record,
        "record(ops=False)": lambda: torchmem.record(ops=False),
        "idle callback": idle_callback,
        "MemTracker": mem_tracker,
        "torch.profiler": lambda: torch.profiler.profile(profile_memory=True, with_stack=True),
    }
    if torch.cuda.is_available():  # It cannot start without one.
        found["MemoryTracker"] = lambda: torch_memory_tracker(model)
        found["torch's history"] = torch_history
    return found


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(title, work, model, rounds, warm_up=lambda: None, repeats=1):
    """Alternates plain and observed runs, and prints the median ratio. Peers get one round.

    Each run is the fastest of `repeats`, since a shared host slows some by a fifth.
    """
    print(title)
    for name, tool in tools(model).items():
        plain, observed = [], []
        is_ours = name in (
            "torchmem.record",
            "record(ops=False)",
            "idle callback",
            "torch's history",
        )
        for _ in range(rounds if is_ours else 1):
            warm_up()
            plain.append(min(seconds(work) for _ in range(repeats)))
            with tool():
                if is_ours:
                    warm_up()
                observed.append(min(seconds(work) for _ in range(repeats if is_ours else 1)))
        ratio = statistics.median(b / a for a, b in zip(plain, observed, strict=True))
        print(f"  {name:18}{ratio:7.3f}x  (plain {statistics.median(plain) * 1e3:.2f} ms)")


def add_many(count, depth=30):
    if depth > 1:
        return add_many(count, depth - 1)
    x = torch.ones(16)
    for _ in range(count):
        x + x


def op():
    compare("x + x under 30 frames, 5,000 times", lambda: add_many(5000), torch.nn.ReLU(), 61)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory():
    print("Memory for each op with one allocation")
    with tempfile.TemporaryDirectory() as directory:
        for name, tool, count in [
            ("record(path=...)", lambda: torchmem.record(path=f"{directory}/trace"), 1_000_000),
            ("record()", torchmem.record, 1_000_000),
            ("torch.profiler", tools(None)["torch.profiler"], 10_000),
        ]:
            with tool() as result:
                add_many(count // 5)
                before = resident_bytes()
                add_many(count)
                if name != "torch.profiler":
                    grown = resident_bytes() - before
            if name == "torch.profiler":  # It builds its events when it stops.
                grown = (resident_bytes() - before) / 1.2
            print(f"  {name:18}{grown / count:9.1f} B")
            del result


def report():
    print("Load and peak report, with the peak at the very end")
    for events in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as directory:
            with torchmem.record(path=f"{directory}/trace"):
                add_many(events // 4)
                torch.empty(1 << 20)
            elapsed = seconds(lambda: str(torchmem.load(f"{directory}/trace")))
        print(f"  {events:>12,} events{elapsed:7.3f} s")


def counters():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.ones(1, device=device)
    functions = {"torchmem": torchmem.memory_allocated}
    if device == "cuda":
        functions["torch.accelerator"] = torch.accelerator.memory_allocated
    print(f"memory_allocated() on {device}")
    for name, function in functions.items():
        best = min(seconds(lambda f=function: [f() for _ in range(1000)]) for _ in range(5))
        print(f"  {name:18}{best * 1e3:9.3f} us")


def gpt2():
    import transformers

    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for shape, rounds, repeats in (((4, 256), 21, 3), ((24, 1024), 3, 1)):
        ids = torch.randint(3, 30000, shape, device="cuda")

        def step(ids=ids):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()

        step()
        compare(f"GPT-2 step, {shape[0]} x {shape[1]} tokens", step, model, rounds, step, repeats)


if __name__ == "__main__":
    # The CPU's counters stay on once used, so they come last.
    everything = [op, memory, report, *[gpt2] * torch.cuda.is_available(), counters]
    for benchmark in everything:
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
