"""What a step costs when it does not fit on the GPU, and what the steps after it cost.

    python benchmarks/spilling.py

It trains a Llama of 16 layers on 8 x 2048 tokens, under a limit that this step exceeds.
"""

import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
import torchmem

sys.path.insert(0, str(Path(__file__).with_name("traces")))

LONG, USUAL = 2048, 1024


def main():
    import workloads

    warnings.filterwarnings("ignore", "a GPU is full")
    torchmem.install("cuda", spill="16 GiB")
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = workloads.llama(16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(length):
        start = time.perf_counter()
        ids = workloads.tokens(8, length)
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def median_step(length, count):
        return statistics.median(step(length) for _ in range(count))

    long_seconds, usual_seconds = median_step(LONG, 5), median_step(USUAL, 9)
    peak = torch.cuda.max_memory_allocated()
    print(f"{peak / 2**30:.1f} GiB; steps of {long_seconds:.3f} s and {usual_seconds:.3f} s")
    for excess in (0.05, 0.2):
        limit = int(peak / (1 + excess))
        torch.cuda.empty_cache()
        torchmem.install("cuda", limit=limit)
        median_step(USUAL, 3)
        torch.cuda.reset_peak_memory_stats()
        first = step(LONG)
        after = [step(USUAL) / usual_seconds for _ in range(9)]
        stats = torchmem.memory_stats("cuda")
        later = min(step(LONG) for _ in range(4))
        median_step(USUAL, 20)
        print(
            f"{excess:.0%} over: {first / long_seconds:.2f}x, or {later / long_seconds:.2f}x in a "
            f"row; then {after[0]:.3f}x and {statistics.median(after[1:]):.3f}x; spilled "
            f"{stats['spilled_bytes.all.peak'] / (peak - limit):.2f}x the overflow, and "
            f"{stats['spilled_bytes.all.current']} bytes remain",
            flush=True,
        )


if __name__ == "__main__":
    main()
