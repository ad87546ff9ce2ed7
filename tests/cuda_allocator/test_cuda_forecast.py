"""`watch` says when a GPU will be full."""

from pathlib import Path

import torch
from cuda_helpers import MIB, empty
from torchmem._leaks.watched import WatchedRecording
from torchmem._live.job import LiveJob
from torchmem._trace.recording import Recording


def leak_and_forecast(path):
    model, kept = torch.nn.Identity(), []
    with WatchedRecording(Recording((), path, stacks=True)):
        for _ in range(40):
            kept.append(model(empty(2 * MIB)))
    (job := LiveJob(Path(path))).refresh()
    seconds, place = job.first_to_fill
    return place, seconds * job.growth.steps / job.growth.seconds


def test_a_leak_on_the_gpu_gets_a_forecast(on_either, tmp_path):
    place, steps = on_either(leak_and_forecast, str(tmp_path / "t"), install={"limit": "200 MiB"})
    assert (place, round(steps)) == ("cuda:0", 60)
