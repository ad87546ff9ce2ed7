"""Compares torchmem's CUDA allocator with torch's three, on a GPU.

    python benchmarks/cuda_allocator.py events      the cost of one allocation or free
    python benchmarks/cuda_allocator.py jobs        wall time and waste of traces/workloads.py
    python benchmarks/cuda_allocator.py streams     the same for traces/stream_workloads.py
    python benchmarks/cuda_allocator.py long        the same for two jobs of 20 s or more
    python benchmarks/cuda_allocator.py stall       a cached request during another thread's miss

Each allocator has a process, and they take turns. Times are medians, or nan for a job that ran out
of memory.

`events` replays each trace through torch's allocator interface, with no kernels. Its first pass
starts from an empty cache, and so is all that the allocator costs that job on the host.

`jobs` first runs each job untimed, to load its kernels. Each timed run starts from an empty cache,
so it pays for all of its allocator's growth. The waste is that of the run that reserved the most.
It turns off cuDNN's attention, which would spend minutes on a plan for each length. It needs
transformers, torchvision and about 70 GiB.
"""

import argparse
import array
import ctypes
import functools
import gc
import json
import lzma
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
TRACES = HERE / "traces"
JOBS = sorted(path.name.split(".")[0] for path in TRACES.glob("*.trace.xz"))
STREAM_JOBS = ["serve_on_two_streams", "prefetch_layers", "gather_layers", "copy_batches"]
LONG_JOBS = ["long_varlen_train", "long_filling_train"]
SETTINGS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "torchmem": "",
}
PEERS = ["expandable", "cudaMallocAsync"]
EVENT_PASSES = 9


@functools.cache
def read_events(job):
    """Returns (size, slot) pairs that end with every block freed, and the number of slots."""
    events, slots, spare, count = array.array("Q"), {}, [], 0
    for line in lzma.decompress((TRACES / f"{job}.trace.xz").read_bytes()).splitlines():
        kind, value, *_ = line.split()
        if kind == b"a":
            slots[count] = spare.pop() if spare else len(slots)
            events.extend((int(value), slots[count]))
            count += 1
        else:
            spare.append(slots.pop(int(value)))
            events.extend((0, spare[-1]))
    for slot in slots.values():
        events.extend((0, slot))
    return events, len(slots) + len(spare)


def describe_machine():
    import torch

    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def activity():
    from torchmem._core import cuda_allocator

    return cuda_allocator.activity(0)


def peaks():
    import torch

    stats = torch.cuda.memory_stats()
    return {name: stats[f"{name}_bytes.all.peak"] for name in ("requested", "reserved")}


def allocate_method():
    """Torch's current allocator, and the slot of its `allocate`."""
    from torchmem._allocator.cuda import _interface

    name = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
    allocator = ctypes.c_void_p.in_dll(ctypes.CDLL("libc10_cuda.so"), name)
    return allocator, ctypes.c_size_t(_interface().methods.index("DataPtr allocate(size_t)"))


def measure_events(job, library_path):
    import torch

    allocator, slot = allocate_method()
    events, block_count = read_events(job)
    address, count = ctypes.c_void_p(events.buffer_info()[0]), len(events) // 2
    blocks = ctypes.create_string_buffer(32 * block_count)
    replay = ctypes.CDLL(library_path).replay
    replay.restype = ctypes.c_double

    passes, calls = [], [activity()["driver_calls"]]
    is_async = torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    for _ in range(2 if is_async else EVENT_PASSES):  # It is slow, and warm after one.
        passes.append(replay(allocator, slot, address, ctypes.c_size_t(count), blocks))
        calls.append(activity()["driver_calls"])
        if len(passes) == 1:
            first = peaks()
    return {
        **first,
        "first_ms": passes[0] / 1e6,
        "warm_ns": statistics.median(passes[len(passes) // 2 :]) / count,
        "first_calls": calls[1] - calls[0],
        "warm_calls": calls[-1] - calls[-2],
        "passes_ns": [total / count for total in passes],
    }


def measure_stall(library_path):
    """One thread times cached requests, while the other grows by 16 GiB in steps of 1 GiB."""
    import torch

    library, kept = ctypes.CDLL(library_path), []
    library.slowest_requests.restype = None
    torch.empty(1024, device="cuda")
    is_done, times = ctypes.c_int(0), (ctypes.c_double * 2)()
    arguments = (*allocate_method(), ctypes.byref(is_done), times)
    (thread := threading.Thread(target=library.slowest_requests, args=arguments)).start()
    time.sleep(0.01)
    with torch.cuda.stream(torch.cuda.Stream()):
        kept += [torch.empty(1 << 28, device="cuda") for _ in range(16)]
    is_done.value = 1
    thread.join()
    return {"worst_us": times[0] / 1e3, "slow_count": times[1]}


def measure_floor(job):
    import in_flight
    import stream_workloads

    history, progress = in_flight.observe(getattr(stream_workloads, job))
    return in_flight.floor_bytes(history, progress)


def measure_job(job):
    import stream_workloads
    import torch
    import workloads

    before = activity()
    torch.manual_seed(0)
    start = time.perf_counter()
    try:
        getattr(stream_workloads if job in STREAM_JOBS else workloads, job)()
    except torch.OutOfMemoryError:
        start = math.nan
    torch.cuda.synchronize()
    return {
        "seconds": time.perf_counter() - start,
        **peaks(),
        **{name: count - before[name] for name, count in activity().items()},
    }


def serve(allocator):
    import torch
    import torchmem

    if allocator == "torchmem":
        torchmem.install("cuda")
    sys.path.insert(0, str(TRACES))
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.empty(1, device="cuda")
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        result = globals()[function](*arguments)
        gc.collect()
        gc.freeze()  # Otherwise each turn spends most of a second on what the imports made.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        print(json.dumps(result), flush=True)


def start_servers(allocators):
    env = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    return {
        allocator: subprocess.Popen(
            [sys.executable, __file__, "events", "--serve", allocator],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**env, "PYTORCH_CUDA_ALLOC_CONF": SETTINGS[allocator]},
        )
        for allocator in allocators
    }


def ask(servers, *request):
    """Returns each server's answer, by name. They work at the same time."""
    for server in servers.values():
        print(json.dumps(request), file=server.stdin, flush=True)
    return {name: json.loads(server.stdout.readline()) for name, server in servers.items()}


def take_turns(servers, options, *request):
    """The order alternates, so that a drift in the machine's speed favours nobody."""
    results = {name: [] for name in servers}
    for turn in range(options.rounds):
        for name in list(servers)[:: -1 if turn % 2 else 1]:
            if name not in PEERS or turn < (options.peer_rounds or options.rounds):
                results[name].append(ask({name: servers[name]}, *request)[name])
    return results


def median(runs, key):
    return statistics.median(run[key] for run in runs)


def describe_use(run, stock_run):
    requested = run["requested"] or stock_run["requested"]  # cudaMallocAsync does not count them.
    return f"{requested / run['reserved']:6.1%} of {run['reserved'] / 2**30:5.2f} GiB"


def compare_events(servers, options, job, library_path):
    results = take_turns(servers, options, "measure_events", job, library_path)
    stock_ns = median(results["default"], "warm_ns")
    for name, runs in results.items():
        warm_ns, first_ms = median(runs, "warm_ns"), median(runs, "first_ms")
        calls = "; {first_calls} driver calls, then {warm_calls} a pass".format(**runs[0])
        print(
            f"{job:25} {name:16} {warm_ns:5.0f} ns ({stock_ns / warm_ns:.1f}x), first pass "
            f"{first_ms:4.0f} ms, {describe_use(runs[0], results['default'][0])}"
            f"{calls if name == 'torchmem' else ''}",
            flush=True,
        )
    return results


def compare_stalls(servers, options, library_path):
    results = take_turns(servers, options, "measure_stall", library_path)
    for name, runs in results.items():
        worst, slow = median(runs, "worst_us"), median(runs, "slow_count")
        print(f"{name:16} the slowest took {worst:.0f} us, and {slow:.0f} over 100 us", flush=True)
    return results


def compare_jobs(servers, options, job):
    if job not in LONG_JOBS:
        ask(servers, "measure_job", job)
    results = take_turns(servers, options, "measure_job", job)
    worst = {name: max(runs, key=lambda run: run["reserved"]) for name, runs in results.items()}
    stock_seconds = median(results["default"], "seconds")
    for name, runs in results.items():
        seconds, times = median(runs, "seconds"), [run["seconds"] for run in runs]
        moves = "; {page_moves} moves, {driver_calls} driver calls".format(**worst[name])
        print(
            f"{job:25} {name:16} {seconds:5.2f} s ({seconds / stock_seconds:.3f}; "
            f"{min(times):.2f} to {max(times):.2f}), {describe_use(worst[name], worst['default'])}"
            f"{moves if name == 'torchmem' else ''}",
            flush=True,
        )
    return results


def measure(servers, options):
    """Yields the name and the results of each comparison."""
    with tempfile.TemporaryDirectory() as directory:
        library_path = f"{directory}/events.so"
        command = ["cc", "-O2", "-shared", "-fPIC", HERE / "cuda_events.c", "-o", library_path]
        subprocess.run(command, check=True)
        for job in JOBS * ("events" in options.benchmarks):
            yield f"events {job}", compare_events(servers, options, job, library_path)
        if "stall" in options.benchmarks:
            yield "stall", compare_stalls(servers, options, library_path)
    for job in options.jobs * ("jobs" in options.benchmarks):
        yield job, compare_jobs(servers, options, job)
    for job in STREAM_JOBS * ("streams" in options.benchmarks):
        yield job, compare_jobs(servers, options, job)
        floor = ask({"ours": servers["torchmem"]}, "measure_floor", job)["ours"]
        print(f"{job:25} work in flight needs {floor / 2**30:.2f} GiB", flush=True)
    for job in LONG_JOBS * ("long" in options.benchmarks):
        yield job, compare_jobs(servers, options, job)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "benchmarks", nargs="+", choices=["events", "stall", "jobs", "streams", "long"]
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, help="for `jobs`")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each allocator")
    parser.add_argument("--peer-rounds", type=int, help="fewer turns for the peers")
    parser.add_argument("--json", type=Path, help="also write every measurement here")
    parser.add_argument("--serve", choices=SETTINGS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve)

    servers, everything = start_servers(["default", "torchmem", *options.peers]), {}
    print(ask(servers, "describe_machine")["default"], flush=True)
    for name, results in measure(servers, options):
        everything[name] = results
        if options.json:
            options.json.write_text(json.dumps(everything))
    for server in servers.values():
        server.communicate()


if __name__ == "__main__":
    main()
