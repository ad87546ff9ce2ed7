"""The verdict on programs whose growth is known by construction."""

import collections
import io
import mmap
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from job_support import MIB, watched
from support import ROOT, run_python
from torch import nn

pytestmark = pytest.mark.usefixtures("no_garbage")
FINDS_HELPERS = {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'tests' / 'job'}"}


def train(steps, after_step=lambda step: None, length=lambda step: 4):
    model = nn.Linear(16, 256)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(steps):
        logits = model(torch.ones(length(step), 16))
        logits.sum().backward()
        optimizer.step()
        after_step(step)


def saved_bytes():
    buffer = io.BytesIO()
    buffer.write(bytes(MIB))
    return buffer


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones(MIB // 8),
        lambda: b"x" * MIB,
        saved_bytes,
        lambda: [float(n) for n in range(MIB // 32)],
    ],
    ids=["array", "bytes", "BytesIO", "floats"],
)
def test_memory_outside_tensors_gets_its_line_and_holder(make):
    history = {"kept": []}
    growth = watched(lambda: train(24, lambda _: history["kept"].append(make()))).growth
    (site,) = growth.sites
    assert (growth.verdict, site.memory, site.file) == ("grows", "heap", __file__)
    assert site.holder.endswith("history['kept'][*]`")
    assert site.bytes_per_step == pytest.approx(MIB, rel=0.2)


def test_memory_that_no_allocator_gives_still_denies_an_all_clear():
    maps = []

    def map_more(_):
        maps.append(mmap.mmap(-1, 2 * MIB, mmap.MAP_PRIVATE))
        maps[-1][:: mmap.PAGESIZE] = b"x" * (2 * MIB // mmap.PAGESIZE)

    growth = watched(lambda: train(40, map_more)).growth
    assert growth.verdict == "grows"
    assert growth.bytes_per_step == pytest.approx(2 * MIB, rel=0.2)


@pytest.mark.parametrize(
    ("mib_by_step", "expected"),
    [
        ({5: 200}, {"tensors"}),
        ({25: 200}, {"tensors"}),
        ({5: 20, 15: 60, 25: 200}, {"tensors", "unexplained"}),
    ],
    ids=["one early rise", "one late rise", "uneven growth"],
)
def test_beside_a_small_leak_only_what_keeps_rising_is_growth(mib_by_step, expected):
    """It has its own process, since a rise counts as large only against the resident size."""
    source = f"""
        import mmap, torch
        from job_support import MIB, watched

        def serve():
            model, kept, maps = torch.nn.Linear(8, 1024).requires_grad_(False), [], []
            for step in range(40):
                kept.append(model(torch.ones(8)))
                if mib := {mib_by_step}.get(step - 1):
                    maps.append(mmap.mmap(-1, mib * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))

        print(*(site.memory for site in watched(serve).growth.sites))
    """
    assert set(run_python(source, env=FINDS_HELPERS).stdout.split()) == expected


def test_searches_on_many_threads_leave_no_memory_behind():
    """malloc gives each thread an arena, which would keep the tables of a search made there."""
    source = """
        import threading, torch
        from job_support import MIB
        from torchmem._leaks.search import Search

        def resident_bytes():
            with open("/proc/self/status") as status:
                return int(status.read().partition("RssAnon:")[2].split()[0]) << 10

        def search():
            with Search(bounded=True) as found:
                found.walk_all()

        def serve():
            with one_at_a_time:
                search()
            all_searched.wait()

        rows = [[[] for _ in range(500)] for _ in range(500)]
        shared = [list(row) for row in rows]
        bytearray(30 * MIB)  # After freeing this, glibc takes blocks up to its size from arenas.
        one_at_a_time, all_searched = threading.Lock(), threading.Barrier(9)
        search()
        before = resident_bytes()
        for _ in range(8):
            threading.Thread(target=serve).start()
        all_searched.wait()
        print((resident_bytes() - before) // MIB)
    """
    assert int(run_python(source, env=FINDS_HELPERS).stdout) < 24


@pytest.mark.parametrize(("epochs", "steps"), [(2, 30), (3, 7), (3, 50), (4, 33)])
def test_growth_by_the_epoch(epochs, steps):
    features = []

    def validate(step):
        if (step + 1) % steps == 0:
            features.append(torch.ones(MIB))

    (site,) = watched(lambda: train(epochs * steps, validate)).growth.sites
    assert site.holder.endswith("features[*]`")
    assert site.bytes_per_step == pytest.approx(4 * MIB / steps, rel=0.25)


def test_a_result_that_each_epoch_replaces_is_steady():
    best = {}

    def validate(step):
        if (step + 1) % 20 == 0:
            best["features"] = torch.ones(MIB)

    assert watched(lambda: train(60, validate)).growth.verdict == "steady"


def test_one_rise_into_a_list_is_not_called_steady():
    features = []
    growth = watched(
        lambda: train(50, lambda n: n == 30 and features.append(torch.ones(MIB)))
    ).growth
    assert growth.verdict == "unknown" and "too seldom" in growth.reason


@pytest.mark.parametrize("seed", range(3))
def test_inputs_of_varied_or_rising_size_are_no_leak(seed):
    generator = random.Random(seed)
    lengths = [generator.randrange(8, 500) for _ in range(50)]
    assert watched(lambda: train(50, length=lengths.__getitem__)).growth.verdict == "steady"
    growth = watched(lambda: train(50, length=sorted(lengths).__getitem__)).growth
    assert growth.verdict == "steady" and "input rose" in growth.notes[0]


def test_a_buffer_that_is_joined_beside_rising_inputs_is_a_leak():
    state = {"all": torch.ones(0)}

    def gather(step):
        state["all"] = torch.cat([state["all"], torch.ones(100 * step)])

    (site,) = watched(lambda: train(50, gather, lambda step: 4 + step)).growth.sites
    assert site.holder.endswith("state['all']`")


def test_a_generation_s_cache_is_no_leak():
    def decode():
        model, kv_cache = nn.Linear(8, 8), torch.ones(0, 8)
        with torch.no_grad():
            for _ in range(40):
                kv_cache = torch.cat([kv_cache, model(torch.ones(1, 8))])

    growth = watched(decode).growth
    assert growth.verdict == "steady" and "generation's cache" in growth.notes[0]


def test_of_two_holders_at_one_line_the_larger_is_blamed():
    def evaluate():
        model, losses, logits = nn.Linear(8, 4096), torch.ones(0), torch.ones(0)
        with torch.no_grad():
            for _ in range(24):
                out = model(torch.ones(8))
                logits, losses = torch.cat([logits, out]), torch.cat([losses, out[:1]])

    assert watched(evaluate).growth.sites[0].holder == "`logits`"


def test_autograd_nodes_have_their_size():
    def average_losses():
        model, average = nn.Linear(4, 4), 0
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(40):
            loss = model(torch.ones(4))
            for _ in range(300):
                loss = loss.neg()
            loss.sum().backward()
            optimizer.step()
            average = average + loss

    site = watched(average_losses).growth.sites[0]
    assert (site.memory, site.holder) == ("autograd nodes", "`average`")
    assert 200 < site.bytes_per_step / site.nodes_per_step < 2000


def test_a_bounded_buffer_of_arrays_gives_its_size_when_full():
    replay = collections.deque(maxlen=10_000)
    (site,) = watched(lambda: train(24, lambda _: replay.append(np.ones(MIB // 8)))).growth.sites
    assert site.limit.bytes == pytest.approx(10_000 * MIB, rel=0.1)


def test_calls_that_overlap_on_threads_all_count():
    class Slow(nn.Linear):
        def forward(self, x):
            time.sleep(0.003)
            return super().forward(x)

    def serve():
        model, kept = Slow(8, 1024).requires_grad_(False), []
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: kept.append(model(torch.ones(8))), range(120)))

    growth = watched(serve).growth
    assert growth.steps == 120 and growth.bytes_per_step == pytest.approx(4096, rel=0.1)


def test_a_smaller_model_that_runs_after_a_larger_one_is_judged_too():
    def distil():
        teacher, student = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), nn.Linear(8, 8)
        with torch.no_grad():
            for _ in range(20):
                teacher(torch.ones(8))
            kept = []
            for _ in range(60):
                kept.append(student(torch.ones(8)))

    assert watched(distil).growth.sites[0].holder == "`kept[*]`"


def test_the_clock_hides_no_signal():
    def wait_for_alarm():
        alarms = []
        previous = signal.signal(signal.SIGVTALRM, lambda *_: alarms.append(1))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        sum(range(50_000_000))  # One call that holds the GIL through the alarm and a tick.
        turns = 0
        while not alarms and turns < 1_000_000:
            turns += 1
        signal.signal(signal.SIGVTALRM, previous)
        assert turns < 10

    watched(wait_for_alarm)


def test_a_program_with_no_steps_is_judged_by_the_clock():
    def preprocess():
        rows, deadline = [], time.monotonic() + 3.5
        while time.monotonic() < deadline:
            rows.append(np.ones(MIB // 8))
            time.sleep(0.05)

    (site,) = watched(preprocess).growth.sites
    assert (site.per, site.holder) == ("second", "`rows[*]`")
    assert 5 * MIB < site.bytes_per_step < 22 * MIB
