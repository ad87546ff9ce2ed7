"""How `torchmem run` finds steps, and what grows with them."""

import collections
import json
import random
import signal
import types

import pytest
import torch
import torchmem
from support import run_torchmem
from torch import nn
from torchmem._leaks.monitor import GrowthMonitor
from torchmem._leaks.series import Series


def monitored(program, *arguments):
    with torchmem.record(), GrowthMonitor() as monitor:
        program(*arguments)
    return monitor.report()


def train(steps, after_step=lambda state, loss: None, device="cpu"):
    model, criterion = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device), nn.MSELoss()
    optimizer, generator = torch.optim.Adam(model.parameters()), random.Random(0)
    state = types.SimpleNamespace(losses=[], total=0, recent=collections.deque(maxlen=1000))
    for _ in range(steps):
        for _ in range(2):
            batch = torch.ones(generator.randrange(1, 50), 8, device=device)
            loss = criterion(model(batch), batch)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(state, loss)
    return model


@pytest.mark.parametrize("steps", [6, 300])
def test_a_leak_in_locals_that_are_gone_by_the_end(steps, device):
    report = monitored(train, steps, lambda state, loss: state.losses.append(loss + 1), device)
    assert (report.unit, report.steps) == ("optimizer steps", steps)
    assert report.bytes_per_step == (4 if device == "cpu" else 512)
    assert report.sites[0].holder == "`state.losses[*]`"
    assert "a local of train()" in " ".join(str(report).split())


@pytest.mark.parametrize("steps", [5, 20, 150])
def test_clean_training(steps):
    report = monitored(train, steps)
    assert report.verdict == "steady" and "did not keep growing" in str(report)


def test_a_buffer_that_is_still_filling_grows_and_a_full_one_does_not():
    def keep(state, loss):
        state.recent.append(loss.detach() + 1)

    (site,) = monitored(train, 50, keep).sites
    assert site.limit == (49, 1000, 4000) and "will take 3.9 KiB when full" in str(site.outline())

    def keep_few(state, loss):
        keep(state, loss)
        while len(state.recent) > 20:
            state.recent.popleft()

    assert monitored(train, 100, keep_few).verdict == "steady"


def test_a_running_total_that_keeps_the_graph():
    def add(state, loss):
        state.total += loss

    (site,) = monitored(train, 20, add).sites
    assert site.holder.startswith("`state.total` -> AddBackward0") and site.nodes_per_step > 0


@pytest.mark.parametrize("training_steps", [0, 10])
def test_calls_of_the_root_module_are_steps_too(training_steps):
    def evaluate():
        model, squash, outputs = train(training_steps), nn.Sigmoid(), []
        with torch.no_grad():
            for _ in range(30):
                outputs.append(model(squash(torch.ones(8))))

    report = monitored(evaluate)
    assert (report.unit, report.steps, report.bytes_per_step) == (
        "calls of the root module",
        30,
        32,
    )
    assert report.sites[0].holder == "`outputs[*]`"


def test_what_a_signal_handler_raises_reaches_the_program():
    model, counts = nn.Identity(), collections.Counter()

    def expire(*_):
        counts["raised"] += 1
        raise TimeoutError

    def wait(raised):  # On Python 3.13, a `try` misses a signal at the end of its own loop.
        while counts["raised"] == raised:
            model(None)

    def wait_for_timeouts():
        for raised in range(200):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                wait(raised)
            except TimeoutError:
                counts["caught"] += 1

    previous = signal.signal(signal.SIGVTALRM, expire)
    try:
        report = monitored(wait_for_timeouts)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert counts["caught"] == 200 and report.sites == []


def test_a_fault_of_the_monitor_does_not_reach_the_program(monkeypatch):
    monkeypatch.setattr(Series, "list_blocks", None)
    with torchmem.record(), GrowthMonitor() as monitor:
        train(3)
    assert monitor.failure.startswith("TypeError")


def test_too_few_steps_get_no_verdict():
    assert monitored(torch.ones, 4).verdict == "unknown"
    assert str(monitored(train, 2)).startswith("Too few optimizer steps (2)")


SCRIPT = """
import torch

def main():
    model, history = torch.nn.Linear(8, 8), []
    for _ in range(20):
        history.append(model(torch.ones(8)).detach())

main()
"""


def test_run_ends_its_report_with_the_growth(tmp_path):
    (tmp_path / "serve.py").write_text(SCRIPT)
    ending = run_torchmem("run", "serve.py", cwd=tmp_path).stderr.split("\n\n")[-2:]
    assert ending[0] == "Memory grew by 32 B a step over 20 calls of the root module."
    assert "serve.py:7" in ending[1] and "Held by `history[*]`" in ending[1]
    growth = json.loads(run_torchmem("run", "--json", "serve.py", cwd=tmp_path).stdout)["growth"]
    assert (growth["bytes_per_step"], growth["sites"][0]["line"]) == (32, 7)
