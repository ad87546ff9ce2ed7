"""Programs that call torchmem from awkward places. `python awkward_callers.py NAME...` runs each in
a forked child, so that each meets torchmem's first use, and torch is imported only once."""

import contextlib
import faulthandler
import gc
import os
import random
import signal
import sys
import threading
import traceback
import warnings

import pytest
import torch
import torchmem
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

PROGRAMS = {}


def program(function):
    def run_with_a_deadline():
        faulthandler.dump_traceback_later(120, exit=True)
        function()

    PROGRAMS[function.__name__] = run_with_a_deadline
    return function


def use_everything():
    """Each kind of observation, around a known allocation."""
    torchmem.reset_peak_memory_stats("cpu")
    assert torchmem.max_memory_allocated("cpu") >= torchmem.memory_allocated("cpu") >= 0
    with torchmem.MemoryProbe(devices="cpu") as probe, torchmem.MemoryTracker() as tracker:
        before = probe.snapshot()
        with torchmem.record(tensors=True) as trace:
            held = torch.UntypedStorage(54321, device="cpu")
        probe.compare(before, probe.snapshot())
    assert held.nbytes() in [allocation.size for allocation in trace.allocations]
    assert trace.notes == [] and tracker.memories_allocated is not None


def assert_all_is_off():
    from torchmem._hooks import switches

    assert not +switches._holds
    assert "torchmem" not in torch.optim.Optimizer.profile_hook_step.__module__
    assert gc.isenabled()


@program
def under_every_hook_and_mode():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    class Ops(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    def note(*arguments):
        seen.append(arguments)

    graph = torch.ones(3, requires_grad=True).exp()  # Finding what it saved takes another trial.
    nn.modules.module.register_module_forward_pre_hook(note)
    nn.modules.module.register_module_forward_hook(note)
    nn.modules.module.register_module_full_backward_hook(note)
    threading.setprofile(note)
    torch.set_default_dtype(torch.float16)
    with (
        torch.device("meta"),
        torch.autocast("cpu"),
        torch.autograd.graph.saved_tensors_hooks(note, note),
        torch.profiler.profile() as profile,
        torch.inference_mode(),
        Functions(),
        Ops(),
    ):
        use_everything()
    assert seen == [] and graph.grad_fn is not None
    assert [event.name for event in profile.events() if "aten::" in event.name] == []
    assert sys.modules["torchmem._hooks.autograd"].problem() is None


@program
def from_a_global_hook():
    seen = []

    def hook(module, *_):
        seen.append(type(module))
        use_everything()

    nn.modules.module.register_module_forward_hook(hook)
    nn.Sequential(nn.ReLU())(torch.ones(3))
    assert seen == [nn.ReLU, nn.Sequential]


@program
def from_inside_torchs_own_machinery():
    def through(value, *_):
        use_everything()
        return value

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            return through(function)(*arguments, **keywords or {})

    x = torch.ones(3, requires_grad=True)
    x.register_hook(through)
    with torch.autograd.graph.saved_tensors_hooks(through, through):
        x.sin().sum().backward()
    with Ops():
        expected = x.cos()
    assert x.grad.equal(expected)
    assert torch.vmap(torch.func.grad(lambda y: through(y).sin()))(x.detach()).equal(expected)


def exclusion_is_free():
    from torchmem._base.undisturbed import exclusive

    other = threading.Thread(target=exclusive(lambda: None), daemon=True)
    other.start()
    other.join(20)
    return not other.is_alive()


@program
def from_finalizers():
    outcomes = []

    class Garbage:
        """Leaves another of its kind behind, so that every collection finds one."""

        def __init__(self):
            self.cycle = self

        def __del__(self):
            outcomes.append(exclusion_is_free() and torchmem.memory_allocated("cpu") >= 4000)
            if all(outcomes) and is_running:
                Garbage()

    class Model(nn.Module):
        def __del__(self):
            outcomes.append(exclusion_is_free())

    held, is_running = torch.ones(1000), True
    assert torchmem.memory_allocated and torchmem.record  # Imports them.
    Garbage()
    gc.set_threshold(50, 1)  # The first one may already be in the second generation.
    with torchmem.record(Model()):
        use_everything()
    is_running = False
    assert len(outcomes) > 1 and all(outcomes) and held is not None


@program
def from_a_signal_handler():
    probe, handled = torchmem.MemoryProbe(devices="cpu"), []
    use_everything()

    def handler(*_):
        assert exclusion_is_free()
        handled.append(probe.snapshot().snapshot_index)
        use_everything()
        if len(handled) < 8:
            signal.setitimer(signal.ITIMER_REAL, 0.003 * len(handled))

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    taken = []
    while len(handled) < 8:
        with torchmem.record():
            taken.append(probe.snapshot().snapshot_index)
    assert sorted(taken + handled) == list(range(len(taken + handled)))


@program
def interrupted_at_each_switch():
    """A real SIGINT arrives just after each seam is switched on or off, first use included."""
    from torchmem._hooks import switches

    switch, remaining = switches._switch, 0

    def switch_and_interrupt(seam, on):
        nonlocal remaining
        switch(seam, on)
        if (remaining := remaining - 1) == 0:
            signal.raise_signal(signal.SIGINT)

    switches._switch = switch_and_interrupt
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for make in (
        lambda: torchmem.record(tensors=True),
        torchmem.MemoryTracker,
        lambda: torchmem.MemoryProbe(devices="cpu"),
        lambda: torchmem.MemoryRecorder(devices="cpu"),
    ):
        for point in range(1, 100):
            remaining = point
            try:
                with make():
                    pass
            except KeyboardInterrupt:
                assert_all_is_off()
            else:
                break
        assert point > 8 and remaining == 1  # The first to pass is the one past the last switch.


@program
def interrupted_by_a_timer():
    class Timeout(Exception):
        pass

    def handler(*_):
        raise Timeout

    with torchmem.record():  # Imports it.
        pass
    gc.freeze()
    signal.signal(signal.SIGALRM, handler)
    delays = random.Random(0)
    for _ in range(25):
        with pytest.raises(Timeout):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 0.05))
            while True:
                with torchmem.record():
                    pass
        assert_all_is_off()


@program
def a_warning_that_is_an_error_leaves_nothing_on():
    os.environ["TORCHMEM_DISABLE_SEAMS"] = "frames"
    warnings.simplefilter("error")
    with pytest.raises(torchmem.TorchmemWarning, match="stacks"), torchmem.record():
        raise AssertionError("the block ran")
    assert_all_is_off()


@program
def forked_while_another_thread_starts():
    from torchmem._base.undisturbed import exclusive

    is_inside, may_leave = threading.Event(), threading.Event()
    threading.Thread(target=exclusive(lambda: (is_inside.set(), may_leave.wait()))).start()
    is_inside.wait()
    assert passes_in_a_child(lambda: (use_everything(), gc.isenabled() or sys.exit(1)))
    may_leave.set()


@program
def from_a_compiled_function():
    def work(x):
        x = x.sin()
        torchmem.install("cpu")
        before = torchmem.memory_allocated("cpu")
        with (
            torchmem.record() as trace,
            torchmem.MemoryTracker(),
            torchmem.MemoryProbe(devices="cpu") as probe,
        ):
            probe.snapshot()
            y = x.cos()
        results.append((torchmem.memory_allocated("cpu") - before, trace))
        return y

    results, x = [], torch.ones(1000)
    compiled = torch.compile(work, backend="eager")
    for _ in range(2):
        assert compiled(x).equal(x.sin().cos())
    growth, trace = results[-1]
    assert growth == x.nbytes and "aten::cos" in [op.name for op in trace.ops]


@program
def under_gevent():
    from gevent import monkey, spawn

    monkey.patch_all()
    with torch.no_grad(), torch.device("meta"):
        spawn(use_everything).get()


@program
def greenlets_keep_their_own_modules():
    from greenlet import getcurrent, greenlet

    class Waits(nn.Module):
        def forward(self, x):
            getcurrent().parent.switch()
            return x.neg()

    models = nn.ModuleDict({name: nn.Sequential(Waits(), nn.Tanh()) for name in "abc"})
    x = torch.ones(3)
    with torchmem.record(models) as trace:
        for order in ("bac", "cba"):
            requests = {name: greenlet(model) for name, model in models.items()}
            for request in requests.values():
                request.switch(x)
                x.abs()
            for name in order:
                requests[name].switch()
    found = [(op.name, op.module) for op in trace.ops if op.parent is None]
    expected = []
    for order in ("bac", "cba"):
        expected += [("aten::abs", None)] * 3
        for name in order:
            expected += [("aten::neg", f"{name}.0"), ("aten::tanh", f"{name}.1")]
    assert found == expected


@program
def a_greenlet_that_waits_in_backward_keeps_its_phase_to_itself():
    from greenlet import getcurrent, greenlet

    x = torch.ones(3, requires_grad=True)
    loss = (hidden := x.neg()).sum()
    hidden.register_hook(lambda _: getcurrent().parent.switch())
    with torchmem.record() as trace:
        training = greenlet(lambda: loss.backward())
        training.switch()
        torch.arange(3)
        training.switch(None)
    phases = {op.name: op.phase for op in trace.ops}
    assert (phases["aten::arange"], phases["aten::neg"]) == ("forward", "backward")


@contextlib.contextmanager
def warnings_as_a_list():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@program
def a_late_cpu_peak_warns_once():
    held = torch.ones(10)
    with warnings_as_a_list() as caught:
        assert torchmem.memory_allocated("cpu") == held.nbytes and caught == []
        torch.empty(1000)
        for _ in range(2):
            assert torchmem.max_memory_allocated("cpu") == held.nbytes + 4000
    (warning,) = caught
    assert "reset_peak_memory_stats" in str(warning.message) and warning.filename == __file__


@program
def a_cpu_peak_that_is_asked_for_first_warns():
    torch.empty(1000)
    with pytest.warns(torchmem.TorchmemWarning, match="earlier"):
        torchmem.memory_stats("cpu")


@program
def cpu_peaks_that_start_before_any_tensor_do_not_warn():
    with warnings_as_a_list() as caught:
        torchmem.memory_allocated("cpu")
        torch.empty(1 << 26)
        assert torchmem.max_memory_allocated("cpu") == 4 << 26
    assert caught == []


@program
def rocm_is_not_silently_unrecorded():
    torch.version.cuda, torch.version.hip = None, "7.0"
    with pytest.warns(torchmem.TorchmemWarning, match="ROCm"), torchmem.record() as trace:
        torch.empty(1000)
    assert trace.peak("cpu").bytes == 4000
    with pytest.raises(torchmem.UnsupportedError, match="ROCm"):
        trace.peak("cuda")
    with pytest.raises(torchmem.UnsupportedError, match="ROCm"):
        torchmem.install("cuda")


@program
def the_other_seams_work_without_the_cpus():
    from torchmem._hooks import checks, values

    os.environ["TORCHMEM_DISABLE_SEAMS"] = "cpu"
    assert list(checks.problems()) == ["cpu", "storages", "meta"] and values.problem() is None


def passes_in_a_child(function):
    if (child := os.fork()) == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, "passed" if passes_in_a_child(PROGRAMS[name]) else "failed", flush=True)
