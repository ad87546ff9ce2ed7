"""Trains over gloo. Rank 1 holds 8 MiB more than the rest, and may meet a bad end."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

wrapper, fate = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
extra = torch.empty(8 << 20 if rank == 1 else 0, dtype=torch.uint8)

for step in range(4):
    if (rank, step, fate) == (1, 2, "killed"):
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    if (rank, step, fate) == (1, 2, "out_of_memory"):
        torch.empty(1 << 50)
    try:
        model(torch.ones(64, 256)).sum().backward()
    except RuntimeError:  # Over NCCL, a rank whose peer has gone just waits.
        time.sleep(60)
    optimizer.step()
    optimizer.zero_grad()

sys.stdout.write(f"{rank} made {dist.group.WORLD._get_sequence_number_for_group()} collectives\n")
dist.destroy_process_group()
# Gloo's threads outlive that call, and need the GIL to drop their last tensors. If Python is
# already exiting by then, torch aborts the process, with or without torchmem.
time.sleep(0.5)
