"""The itemised GPU against `nvidia-smi`, and against the libraries' own counts."""

import json
import sys

import pytest
import torchmem
from job_support import MIB, run_job, write_job
from support import build_c_program, run, run_c_program

LIBRARIES = """
    import json, os, subprocess, cupy, torch, torch.distributed as dist
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    model = torch.nn.Linear(1024, 1024, device="cuda")
    batch = torch.ones(50_000, 1024, device="cuda")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(batch)
    pinned = torch.ones(300 << 20, dtype=torch.uint8, pin_memory=True)
    graph, counter = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    counter.add_(1)
    with torch.cuda.graph(graph):
        for _ in range(3000):
            counter.add_(1)
    graph.replay()
    arrays = []
    for _ in range(30):
        model(batch)
        arrays.append(cupy.ones(10 << 20, "u1"))
    query = ["nvidia-smi", "--query-compute-apps=used_memory", "--format=csv,noheader,nounits"]
    used = [int(word) << 20 for word in subprocess.check_output(query).split()]
    print(json.dumps([used, torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()]))
    try:
        torch.empty(1 << 42, device="cuda")
    except torch.OutOfMemoryError:
        pass
"""


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--allocator"]], ids=["stock", "ours"])
def test_the_driver_s_figure_is_itemised(tmp_path, flags):
    pytest.importorskip("cupy")
    ran, report = run_job(tmp_path, LIBRARIES, *flags)
    used, reserved, allocated = json.loads(ran.stdout.splitlines()[-1])
    (gpu,) = report["host"]["gpus"]
    parts = gpu["parts"]
    assert (gpu["device"], gpu["is_confirmed"]) == ("cuda:0", True)
    assert min(abs(gpu["bytes"] - one) for one in used) <= gpu["bytes"] / 100
    assert (parts["tensors"] + parts["cache"], parts["tensors"]) == (reserved, allocated)
    assert parts["cupy"] == pytest.approx(300 * MIB, rel=0.03)
    assert min(parts["nccl"], parts["graphs"], parts["context"]) > 0
    assert parts["unexplained"] < gpu["bytes"] / 20
    host = report["host"]
    assert host["parts"]["pinned"] == pytest.approx(512 * MIB, rel=0.1)
    assert host["parts"]["unexplained"] < host["peak_bytes"] / 20
    assert report["out_of_memory"]["process_use"]["parts"]["cupy"] == parts["cupy"]
    site = report["growth"]["sites"][0]
    assert (site["device"], site["op"], site["bytes_per_step"]) == ("cuda:0", "cupy", 10 * MIB)


@pytest.mark.gpu
def test_the_async_backend_is_recorded(tmp_path):
    source = """
        import torch, torchmem
        model = torch.nn.Linear(100, 333, device="cuda")
        for _ in range(10):
            model(torch.ones(1001, 100, device="cuda")).sum().backward()
        print(torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())
    """
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    ran, report = run_job(tmp_path, source, env=env)
    peak = report["peaks"][0]
    assert [peak["bytes"], peak["end_bytes"]] == list(map(int, ran.stdout.split()))
    assert report["host"]["gpus"][0]["parts"]["tensors"] == peak["bytes"]


LIGHTNING = """
    import json, sys, lightning, torch, torchmem, transformers
    if sys.argv[1] == "ours":
        torchmem.install()
    # Expandable segments would fill the GPU before they fail, and other tests are using it.
    torch.cuda.set_per_process_memory_fraction(0.5)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4))

        def training_step(self, ids):
            loss = self.gpt2(input_ids=ids, labels=ids, use_cache=False).loss
            if self.global_step == 5:
                try:
                    torch.empty(1 << 40, device="cuda")
                finally:
                    print(json.dumps([torch.cuda.memory_reserved(), torch.cuda.memory_allocated()]))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        devices=1, precision="bf16-mixed", max_epochs=1, enable_progress_bar=False,
        callbacks=[torchmem.LightningCallback()],
    )
    tokens = torch.randint(30_000, (32, 512))
    trainer.fit(Model(), torch.utils.data.DataLoader(tokens, batch_size=4))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["stock", "expandable", "ours"])
def test_a_recording_that_starts_late_itemises_a_failure(tmp_path, allocator):
    """Lightning moves the model to the GPU before it starts a callback."""
    pytest.importorskip("lightning")
    write_job(tmp_path, LIGHTNING)
    env = (
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if allocator == "expandable" else {}
    )
    ran = run(sys.executable, "job.py", allocator, cwd=tmp_path, env=env, check=False)
    assert "OutOfMemoryError" in ran.stderr, ran.stderr
    reserved, allocated = json.loads(ran.stdout.splitlines()[-1])
    (path,) = tmp_path.rglob("torchmem-failures/*.tmem")
    failure = torchmem.load(path).out_of_memory
    use = failure.to_dict()["process_use"]
    parts = use["parts"]
    assert (parts["tensors"] + parts.get("cache", 0), parts["tensors"]) == (reserved, allocated)
    assert parts.get("unexplained", 0) < use["bytes"] / 20


def test_memory_reserved_before_the_recording_is_still_torch_s(tmp_path):
    uses = ("base", "accounting/gpus.c", "accounting/history.c")
    program = build_c_program("gpus_test.c", tmp_path, uses=uses)
    for case in ("one", "growing", "two"):
        run_c_program(program, case)
