"""A full GPU's requests are served from host memory."""

import threading
import time
import warnings

import pytest
import torch
import torchmem
from cuda_helpers import MIB, empty

SMALL_GPU = {"limit": "64 MiB", "spill": "32 MiB"}


def spilled(field="current"):
    return torchmem.memory_stats("cuda")[f"spilled_bytes.all.{field}"]


def survive_a_spike():
    data = torch.randint(256, (48 * MIB,), dtype=torch.uint8)
    resident = empty(40 * MIB)
    free_bytes = torch.cuda.mem_get_info()[0]
    with warnings.catch_warnings(record=True) as caught, torchmem.record() as trace:
        warnings.simplefilter("always")
        spike, more = data.cuda(), empty(4 * MIB)
        assert torch.equal(spike.cpu(), data)
    assert [str(each.message)[:13] for each in caught] == ["a GPU is full"]
    assert (torch.cuda.memory_reserved(), spilled()) == (64 * MIB, 28 * MIB)
    assert trace.peak("cuda").bytes == torch.cuda.memory_allocated() == 92 * MIB
    assert trace.peak("cuda").max_spilled_bytes == 28 * MIB
    assert "so 28.0 MiB spilled" in " ".join(str(trace).split())
    assert "spilled to the host" in trace._repr_html_()
    assert "92.0 MiB" in str(trace) and "92.00 MiB" in str(torchmem.MemoryProbe().snapshot())
    with pytest.raises(torch.OutOfMemoryError, match=r"0 bytes is reserved .* hold 28\.00 MiB"):
        empty(6 * MIB)
    with pytest.raises(RuntimeError, match="spilled"):
        spike.untyped_storage()._share_cuda_()
    taken_bytes = free_bytes - torch.cuda.mem_get_info()[0]

    del spike, more, resident
    for _ in range(600):
        empty(MIB)
    assert (spilled(), spilled("peak")) == (0, 28 * MIB)
    return taken_bytes


@pytest.mark.gpu
def test_a_spike_is_survived(on_gpu):
    """Other processes may share this GPU, so its free memory says little."""
    on_gpu(survive_a_spike, install=SMALL_GPU)


def test_a_spike_takes_only_the_rest_of_the_device(on_fake):
    assert on_fake(survive_a_spike, install=SMALL_GPU) == 24 * MIB


def make_requests(count):
    for _ in range(count):
        empty(MIB)


def outlive_a_spike():
    data = torch.randint(256, (20 * MIB,), dtype=torch.uint8)
    stop_working, finish = [], threading.Event()

    def work_then_wait():
        while not stop_working:
            time.sleep(0.001)
        finish.wait()

    (thread := threading.Thread(target=work_then_wait)).start()
    with warnings.catch_warnings(action="ignore"):
        spike, state = empty(64 * MIB), data.cuda()
        address = state.data_ptr()
        del spike
        make_requests(600)
    spilled_beside_a_working_thread = spilled()
    stop_working.append(True)
    time.sleep(0.5)
    make_requests(2000)
    finish.set()
    thread.join()
    assert (spilled_beside_a_working_thread, spilled()) == (20 * MIB, 0)
    assert state.data_ptr() == address and torch.equal(state.cpu(), data)
    assert torch.cuda.memory_reserved() <= 64 * MIB


def test_what_outlives_a_spike_returns_when_no_other_thread_is_at_work(on_either):
    on_either(outlive_a_spike, install=SMALL_GPU)


def fail_by_a_little():
    with torchmem.record() as trace:
        resident = empty(60 * MIB)  # noqa: F841
        with pytest.raises(torch.OutOfMemoryError):
            empty(10 * MIB)
    return " ".join(str(trace.out_of_memory).split())


def test_a_post_mortem_says_when_spilling_would_have_served(on_either):
    report = on_either(fail_by_a_little, install={"limit": "64 MiB"})
    assert "With 6.0 MiB on the host" in report and 'install(spill="1 GiB")' in report


def train():
    torch.manual_seed(0)
    layers = [torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()) for _ in range(8)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for rows in (256, 16384, 256, 256, 256):
        loss = model(torch.randn(rows, 512, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, torchmem.memory_stats("cuda").get("num_spills")


@pytest.mark.gpu
def test_training_is_bit_identical(on_gpu):
    losses, spills = on_gpu(train, install={"limit": "512 MiB", "spill": "1 GiB"})
    assert spills > 0 and losses == on_gpu(train, install=False)[0]


def refusal(options):
    with pytest.raises(torchmem.UnsupportedError) as caught:
        torchmem.install(*options.pop("devices", ["cuda"]), spill="1 GiB", **options)
    assert torch.cuda.get_allocator_backend() == "native"
    return str(caught.value)


def test_what_cannot_spill_is_refused_at_once(on_fake):
    assert "12.2" in on_fake(refusal, {}, install=False, env={"FAKE_OLD_DRIVER": "1"})
    assert "plain mode" in on_fake(refusal, {"plain": True}, install=False)
    assert "no GPU" in on_fake(refusal, {"devices": ["cpu"]}, install=False)
