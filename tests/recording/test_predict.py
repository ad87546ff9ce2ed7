"""`predict` and the meta device, against really running the job."""

import contextlib
import random
from collections import Counter

import pytest
import torch
import torchmem
from recording_support import here, sizes
from support import run_python
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torchmem._predict.replay import replay

pytestmark = pytest.mark.usefixtures("no_garbage")


class Block(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused, self.norm, self.qkv = is_fused, nn.LayerNorm(32), nn.Linear(32, 96)
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT).softmax(-1) @ v
        return x + self.mlp(mixed.transpose(1, 2).flatten(2))


def transformer(is_fused=False):
    return nn.Sequential(*[Block(is_fused) for _ in range(3)], nn.Linear(32, 50))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.cut, self.blocks = nn.Conv2d(3, 32, 4, 4), transformer()

    def forward(self, x):
        x = self.cut(x).flatten(2).mT
        return self.blocks(torch.cat([x[:, :1], x], 1))


def convolutions():
    stages = [
        (nn.Conv2d(n, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)) for n in (3, 16)
    ]
    return nn.Sequential(*stages[0], *stages[1][:3], nn.AdaptiveAvgPool2d(1))


def trainer(model, shape_of, device):
    optimizer, kept = torch.optim.AdamW(model.parameters(), foreach=False), {}

    def step(size):
        kept["outputs"] = model(torch.ones(shape_of(size), device=device))
        kept["outputs"].log_softmax(-1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def real_trace(step, size):
    with torchmem.record() as trace:
        step(size)
        step(size)
    return trace


@pytest.mark.parametrize(
    ("make", "shape_of", "tried", "target"),
    [
        (transformer, lambda n: (n, 64, 32), [2, 3, 4], 64),
        (transformer, lambda n: (2, n, 32), [16, 24, 32], 512),
        (transformer, lambda n: (2, n + 7, 32), [8, 16, 24, 40], 400),
        (lambda: transformer(True), lambda n: (4, n, 32), [32, 64, 96], 1024),
        (convolutions, lambda n: (n, 3, 64, 64), [2, 3, 4], 48),
        (convolutions, lambda n: (4, 3, n, n), [24, 32, 48], 256),
        (Patches, lambda n: (2, 3, n, n), [16, 24, 32], 96),
    ],
    ids=["batch", "length", "prefix", "fused", "images", "side", "patches"],
)
def test_a_prediction_matches_the_run(device, make, shape_of, tried, target):
    step = trainer(make().to(device), shape_of, device)
    predicted = torchmem.predict(step, sizes=tried).peak(target)
    real = real_trace(step, target).peak()
    assert predicted.low_bytes <= predicted.bytes <= predicted.high_bytes
    assert sum(sizes(predicted, "module").values()) == predicted.bytes
    if device == "cpu":
        assert predicted.bytes == pytest.approx(real.bytes, rel=0.01)
        assert sizes(predicted, "category") == pytest.approx(sizes(real, "category"), rel=0.05)
    elif make is not convolutions:  # On so small a job, cuDNN's workspace is most of the peak.
        rounding = 8 << 20
        assert predicted.low_bytes - rounding <= real.bytes <= predicted.high_bytes + rounding


def test_the_peak_may_move_to_another_moment():
    def step(size):
        torch.ones(1 << 20)
        return torch.ones(size, 1000), torch.ones(size, size + 3)

    prediction = torchmem.predict(step)
    base = prediction.peak(2).bytes - (4 << 20)
    assert prediction.peak(100).bytes == base + (4 << 20)
    assert prediction.peak(5000).bytes == base + 4 * 5000 * (1000 + 5003)
    assert "really ran" in str(prediction) and "<img" in prediction._repr_html_()
    assert list(prediction.to_pandas()["size"]) == [2, 3, 4, 8, 16, 32, 64]


def test_the_largest_size_leaves_room():
    prediction = torchmem.predict(lambda size: torch.empty(size, 1 << 18))
    assert 880 <= prediction.largest("1 GiB", outside=0) < 1024
    assert prediction.largest("2 GiB", outside="1 GiB") == prediction.largest("1 GiB", outside=0)
    assert prediction.outside_bytes > 50 << 20 and prediction.largest("10 MiB") == 0
    with pytest.raises(torchmem.TorchmemError, match="does not grow"):
        torchmem.predict(lambda size: torch.empty(8)).largest("1 TiB")


def test_reserved_bytes_match_a_replay_of_the_run():
    step = trainer(transformer(), lambda n: (n, 256, 32), "cpu")
    predicted = torchmem.predict(step).peak(64).reserved_bytes  # of about 120 pages
    assert predicted == pytest.approx(replay(real_trace(step, 64)).peak_reserved, abs=12 << 20)


@pytest.mark.parametrize("seed", range(8))
def test_data_dependent_shapes_are_refused(seed):
    def step(size):
        x = torch.randn(size * 500, 16, generator=torch.Generator().manual_seed(seed + 9 * size))
        return x[x[:, 0] > 0].repeat(1, 4)

    with pytest.raises(torchmem.TorchmemError, match=r"aten::index .*data-dependent"):
        torchmem.predict(step)


def test_a_loop_over_the_size_is_refused_only_if_it_matters():
    cell = nn.GRUCell(64, 64)

    def unrolled(length):
        state = None
        for _ in range(length):
            state = cell(torch.ones(256, 64), state)

    with pytest.raises(torchmem.TorchmemError, match="number of ops"):
        torchmem.predict(unrolled)

    def collated(size):
        return torch.stack([torch.full([8], random.random()) for _ in range(size)]).repeat(1, 9999)

    predicted = torchmem.predict(collated).peak(64).bytes
    assert predicted == pytest.approx(real_trace(collated, 64).peak().bytes, rel=0.01)


@pytest.mark.parametrize(
    "parts_of",
    [lambda x: [functional.pad(x, (0, 0, 0, -len(x) % 8))], lambda x: x.chunk(4)],
    ids=["padded", "split"],
)
def test_a_size_that_the_step_rounds_is_refused(parts_of):
    model = nn.Linear(8, 4096)

    def step(size):
        for part in parts_of(torch.ones(size, 8)):
            model(part).sum().backward()

    with pytest.raises(torchmem.TorchmemError, match="no activation grew"):
        torchmem.predict(step)
    predicted = torchmem.predict(step, [8, 16, 24]).peak(256).bytes
    assert predicted == pytest.approx(real_trace(step, 256).peak().bytes, rel=0.01)


def test_the_range_covers_a_convolution_that_changes_its_algorithm():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1))
    step = torch.no_grad()(lambda side: model(torch.ones(1, 3, side, side)))
    predicted = torchmem.predict(step, [16, 32, 48]).peak(512)
    assert predicted.low_bytes <= real_trace(step, 512).peak().bytes <= predicted.high_bytes


def test_older_meta_tensors_count_inside_a_tracker():
    model = nn.Linear(1024, 1024, bias=False, device="meta")
    with torchmem.MemoryTracker(nn.Identity()), torchmem.record(model) as trace:
        pass
    assert sizes(trace.peak("meta"), "category")["parameter"] == model.weight.nbytes


def test_bad_arguments_and_failing_steps():
    for wrong, error in (
        ([2, 3, 3], ValueError),
        ([0, 1, 2], ValueError),
        ([1, 2, 2.5], TypeError),
    ):
        with pytest.raises(error):
            torchmem.predict(torch.ones, wrong)
    with pytest.raises(torchmem.TorchmemError, match="allocated no tensor"):
        torchmem.predict(lambda size: None)
    with pytest.raises(ZeroDivisionError):
        torchmem.predict(lambda size: torch.ones(1 // (size - 3) + 9))


@pytest.mark.parametrize("is_built_first", [False, True])
@pytest.mark.parametrize(
    ("make", "shape", "is_fake"),
    [
        (transformer, (8, 128, 32), False),
        (transformer, (8, 128, 32), True),
        (lambda: transformer(True), (8, 256, 32), True),
        (lambda: nn.Sequential(nn.Embedding(9000, 32), transformer()), None, False),
    ],
)
def test_the_meta_device_gives_a_real_runs_peak(make, shape, is_fake, is_built_first):
    def peak_of(device, mode):
        def build():
            with torch.device(device):
                return make()

        with mode:
            model = build() if is_built_first else None
            with torchmem.record() as trace:
                model = model or build()
                optimizer = torch.optim.AdamW(model.parameters())
                for _ in range(2):
                    dtype = torch.float if shape else torch.long
                    x = torch.ones(shape or (8, 64), dtype=dtype, device=device)
                    model(x).flatten(1).log_softmax(-1).mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
        return trace.peak()

    imagined = peak_of(
        *(("cpu", FakeTensorMode()) if is_fake else ("meta", contextlib.nullcontext()))
    )
    found, device = sizes(imagined, "category"), imagined.device
    del imagined
    with torchmem.record() as idle:  # On Python 3.14, torch.profiler leaks other tests' models.
        held = torch.ones(1)
    real = Counter(sizes(peak_of("cpu", contextlib.nullcontext()), "category"))
    real.subtract(sizes(idle.peak(held.device), "category"))
    assert device == "meta"
    for names in (["parameter"], ["activation", "temporary", "gradient", "optimizer_state"]):
        totals = [sum(each.get(name, 0) for name in names) for each in (found, real)]
        assert totals[0] == pytest.approx(totals[1], rel=0.03)


def test_a_huge_model_is_sized_saved_and_priced(tmp_path):
    with torch.device("meta"):
        layers = [nn.Sequential(nn.Linear(1 << 15, 1 << 15, False), nn.GELU()) for _ in range(64)]
        model = nn.Sequential(*layers).bfloat16()
    with torchmem.record(model, path=tmp_path / "t") as trace:
        model(torch.ones(1 << 16, 1 << 15, dtype=torch.bfloat16, device="meta")).sum().backward()
    peak = torchmem.load(tmp_path / "t").peak("meta")
    assert sizes(peak, "category")["parameter"] == 128 << 30
    assert sizes(peak, "dtype") == {"bfloat16": peak.bytes}
    assert trace.what_if(checkpoint="*").bytes < peak.bytes and "Peak on meta" in str(trace)
    torchmem.save_html(trace, tmp_path / "page.html")


def test_a_resized_meta_tensor_counts_at_its_new_size():
    with torchmem.record() as trace:
        line = torch.empty(10, device="meta").resize_(1000).numel() and here()
    peak = trace.peak("meta")
    assert (sizes(peak, "line")[line], peak.end_bytes) == (4000, peak.start_bytes)


def test_a_real_jobs_meta_tensors_stay_out_of_sight():
    with torchmem.record() as trace, torchmem.assert_no_leaks():
        skeleton = nn.Linear(64, 64, device="meta")
        model = nn.Linear(64, 64)
        torch.compile(model, backend="aot_eager")(torch.ones(4096, 64)).sum().backward()
        del model
        torch.compiler.reset()
    peak = trace.peak("meta")
    assert trace.peak().device == "cpu" and "meta" not in trace.devices
    assert peak.bytes - peak.start_bytes == sum(each.nbytes for each in skeleton.parameters())
    with torchmem.record(stacks=False) as blind:
        pass
    with pytest.raises(torchmem.UnsupportedError, match="stacks=True"):
        blind.peak("meta")


def test_older_meta_tensors_do_not_become_the_subject():
    run_python("""
        import torch, torchmem
        with torchmem.record() as first:
            torch.compile(torch.nn.Linear(8, 8))(torch.ones(4, 8)).sum().backward()
        skeleton = torch.nn.Linear(8192, 8192, bias=False, device="meta")
        with torchmem.record() as second:
            torch.ones(3)
        assert first.devices == second.devices == ["cpu"]
        assert (first.peak("meta").bytes, second.peak("meta").bytes) == (0, skeleton.weight.nbytes)
    """)
