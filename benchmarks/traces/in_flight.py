"""The least memory that any allocator needs for a job, given how far its GPU lags behind its host.

A stream can reuse a block as soon as it is freed. Another stream cannot, until the GPU has done
the work that was queued on the block. So a stream holds the most that it has had alive since the
point that the GPU has reached, unless the allocator makes streams wait for each other.
"""

import bisect
import collections
import time

import torch


def observe(job):
    """Runs the job. Returns torch's history, and each stream's (queued, done) times in µs."""
    start = torch.cuda.Event(enable_timing=True)
    marks = []
    known = {0: torch.cuda.default_stream()}

    def mark(*_):
        known[torch.cuda.current_stream().cuda_stream] = torch.cuda.current_stream()
        for handle, stream in list(known.items()):
            event = stream.record_event(torch.cuda.Event(enable_timing=True))
            marks.append((handle, time.time() * 1e6, event))

    def mark_large_modules(module, *_):
        if next(module.children(), None) is not None:
            mark()

    start.record()
    start.synchronize()
    start_us = time.time() * 1e6
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    with torch.nn.modules.module.register_module_forward_hook(mark_large_modules):
        job()
    torch.cuda.synchronize()
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    progress = collections.defaultdict(list)
    for handle, queued_us, event in marks:
        progress[handle].append((queued_us, start_us + 1e3 * start.elapsed_time(event)))
    return history, progress


def floor_bytes(history, progress):
    """A lower bound: work counts as done from when the mark before it is, or if there is none."""
    live = collections.Counter()
    highs = collections.defaultdict(collections.deque)  # falling (bytes, when they were left)
    floor = 0
    for event in history:
        stream, now_us = event["stream"], event["time_us"]
        if event["action"] == "free_completed":
            while highs[stream] and highs[stream][-1][0] <= live[stream]:
                highs[stream].pop()
            highs[stream].append((live[stream], now_us))
            live[stream] -= event["size"]
        elif event["action"] == "alloc":
            live[stream] += event["size"]
            for each, held in highs.items():
                marks = progress.get(each, [])
                running = bisect.bisect(marks, now_us, key=lambda mark: mark[1])
                reached_us = marks[running][0] if running < len(marks) else now_us
                while held and held[0][1] <= reached_us:
                    held.popleft()
            total = sum(max(live[each], highs[each][0][0] if highs[each] else 0) for each in live)
            floor = max(floor, total)
    return floor
