"""Each allocation is charged to the right category, module, line, op and phase."""

from functools import partial

import pytest
import torch
import torchmem
from recording_support import here, made, mlp, sizes
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.*"),
    pytest.mark.usefixtures("no_garbage"),
]
BIG = 1 << 20


def owned_by(trace, device, category):
    """Leaves out lesser models, such as those that torch.profiler leaks on Python 3.14."""
    labelled = (a for a in trace.peak(device).allocations if a.category == category and a.label)
    return {a.label: a.module for a in labelled if not a.module.startswith("Sequential")}


@pytest.mark.parametrize("is_passed", [True, False])
def test_categories_of_a_training_step(device, is_passed):
    x = torch.randn(512, 128, device=device)

    def build():
        model = nn.Sequential(nn.Linear(128, 256), nn.BatchNorm1d(256), nn.Tanh()).to(device)
        return model, torch.optim.Adam(model.parameters())

    subjects = build() if is_passed else ()
    with torchmem.record(*subjects) as trace:
        model, optimizer = subjects or build()
        model(x).sum().backward()
        optimizer.step()
        output = model(x)
        torch.empty(16 * BIG, device=device)
        del model, optimizer, subjects

    parameters = {"0.weight": "0", "0.bias": "0", "1.weight": "1", "1.bias": "1"}
    assert owned_by(trace, device, "parameter").items() >= parameters.items()
    assert owned_by(trace, device, "gradient")["0.weight.grad"] == "0"
    assert owned_by(trace, device, "buffer")["1.running_var"] == "1"
    assert owned_by(trace, device, "optimizer_state")["1.bias.exp_avg_sq"] == "1"
    modules = {group.key: group.categories for group in trace.peak(device).by("module")}
    weights = 4 * (128 * 256 + 256)
    assert modules["2"] == {"activation": output.nbytes}
    assert (modules["0"]["parameter"], modules["0"]["gradient"]) == (weights, weights)
    assert modules["0"]["activation"] == output.nbytes


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        torch.empty(BIG, device=gradient.device)
        return gradient


class Spiky(nn.Module):
    LINE = here(3)

    def forward(self, x):
        return Spike.apply(x)


def test_backward_is_charged_to_the_forward_module_and_line(device):
    model = nn.Sequential(nn.Linear(8, 8), Spiky(), nn.Linear(8, 8)).to(device)
    model(torch.ones(4, 8, device=device)).sum().backward()
    with torchmem.record(model) as trace:
        loss, call_line = model(torch.ones(4, 8, device=device)).sum(), here()
        loss.backward()
    peak = trace.peak(device)
    assert (peak.phase, peak.module, peak.line) == ("backward", "1", Spiky.LINE)
    assert (peak.op, peak.op.phase, peak.op.parent.name) == (
        "aten::empty",
        "backward",
        "SpikeBackward",
    )
    assert sizes(peak, "line")[Spiky.LINE] >= 4 * BIG
    products = [a for a in made(trace, device) if a.phase == "backward" and a.op == "aten::mm"]
    assert {(a.module, a.line) for a in products} == {("0", call_line), ("2", call_line)}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_makes_activations(device, reentrant):
    model, x = mlp(device), torch.randn(32, 64, device=device, requires_grad=True)
    with torchmem.record(model) as trace:
        loss, line = checkpoint(model, x, use_reentrant=reentrant).sum(), here()
        loss.backward()
    relus = [
        (a.phase, a.module, a.category, a.line) for a in made(trace, device) if a.op == "aten::relu"
    ]
    assert relus == [("forward", "1", "activation", line), ("backward", "1", "activation", line)]


def test_without_modules_only_what_joins_a_graph_is_an_activation():
    weight = torch.ones(1000, requires_grad=True)
    with torchmem.record() as trace:
        held = weight.exp(), torch.ones(500), torch.ones(30, 30).t().median()
    found = {(a.op, a.size): a.category for a in made(trace, "cpu")}
    assert found["aten::exp", held[0].nbytes] == "activation"
    assert found["aten::ones", 2000] == "other"
    assert found["aten::median", 3600] == "temporary"


def test_a_closure_runs_forward_inside_the_optimizer():
    model, x = mlp("cpu"), torch.randn(8, 64)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        loss = model(x).square().sum()
        loss.backward()
        return loss

    with torchmem.record() as trace:
        optimizer.step(closure)
    phases = {op.name: op.phase for op in trace.ops}
    assert (phases["aten::linear"], phases["aten::dot"]) == ("forward", "optimizer")
    assert phases["AddmmBackward0"] == "backward"


class Closure:
    def __init__(self, function):
        self.function = function

    def __call__(self):
        return self.function()


@pytest.mark.parametrize("ops", [True, False])
@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda optimizer, f: optimizer.step(f), id="function"),
        pytest.param(lambda optimizer, f: optimizer.step(Closure(f)), id="object"),
        pytest.param(lambda optimizer, f: optimizer.step(Closure(f).__call__), id="method"),
        pytest.param(lambda optimizer, f: optimizer.step(torch.enable_grad()(f)), id="decorated"),
        pytest.param(
            lambda optimizer, f: optimizer.step(closure=partial(Closure.__call__, Closure(f))),
            id="partial",
        ),
    ],
)
def test_a_closure_is_charged_as_if_it_ran_before_the_step(step, ops):
    def record(step):
        model = nn.Linear(16, 512)
        optimizer = torch.optim.AdamW(model.parameters())

        def closure():
            loss = nn.functional.cross_entropy(model(torch.ones(256, 16)), torch.ones(256).long())
            optimizer.zero_grad()
            loss.backward()

        with torchmem.record(model, ops=ops) as trace:
            for _ in range(2):
                step(optimizer, closure)
        return [(a.size, a.category, a.phase, a.module) for a in made(trace, "cpu")]

    def run_in_turn(optimizer, closure):
        closure()
        optimizer.step()

    assert record(step) == record(run_in_turn)


def modules_of(trace, name):
    return [op.module for op in trace.ops if op.name == name]


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.ModuleDict({"fc": nn.Linear(4, 4)})
        self.unregistered = [nn.Tanh()]

    def forward(self, x):
        return self.unregistered[0](self.inner["fc"](x)).sin()


def test_the_parent_resumes_after_its_child():
    with torchmem.record() as trace:
        Outer()(torch.ones(4)).cos()
    found = [modules_of(trace, f"aten::{name}") for name in ("linear", "tanh", "sin", "cos")]
    assert found == [["inner.fc"], [""], [""], [None]]


def test_a_model_that_is_never_called_itself_still_names_its_children():
    with torchmem.record() as trace:
        model = Outer()
        model.forward(torch.ones(4))
    assert modules_of(trace, "aten::linear") == ["inner.fc"]


def test_two_models_with_the_same_paths_stay_apart():
    first, second = mlp("cpu"), mlp("cpu")
    with torchmem.record(first, second) as trace:
        second(first(torch.ones(64)))
    assert modules_of(trace, "aten::relu") == ["1", "Sequential#2.1"]


@pytest.mark.parametrize(
    "convert", [torch.jit.script, lambda m: torch.jit.trace(m, torch.ones(64))]
)
def test_scripted_parameters_are_found(convert):
    model = convert(mlp("cpu"))
    with torchmem.record(model) as trace:
        model(torch.ones(64))
    assert owned_by(trace, "cpu", "parameter")["2.weight"] == "2"


def test_lines_survive_the_reuse_of_dead_code():
    with torchmem.record() as trace:
        for number in range(500):
            exec(compile("\n" * (number % 7) + "torch.ones(3)", f"gén{number}.py", "exec"))
    lines = [allocation.line for allocation in made(trace, "cpu")]
    assert lines == [f"gén{number}.py:{number % 7 + 1}" for number in range(500)]


def test_a_library_frame_yields_to_the_users():
    library = {"torch": torch}
    exec(compile("def f(): return torch.ones(3)", "/x/site-packages/lib.py", "exec"), library)
    with torchmem.record() as trace:
        line = library["f"]() is not None and here()
    (allocation,) = made(trace, "cpu")
    assert (allocation.line, allocation.stack[0]) == (line, ("/x/site-packages/lib.py", 1, "f"))


def test_ops_form_the_profilers_tree():
    model, x = mlp("cpu"), torch.randn(8, 64)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        torchmem.record() as trace,
        torch.profiler.profile(activities=activities) as profile,
        torch.profiler.record_function("step"),
    ):
        model(x).sum().backward()

    def theirs(event):
        return event.name, [theirs(child) for child in event.children]

    def ours(op):
        assert all(child.parent == op for child in op.children)
        assert op.peak_bytes >= max(
            op.start_bytes, op.end_bytes, *(c.peak_bytes for c in op.children)
        )
        return op.name, [ours(child) for child in op.children]

    roots = profile.profiler.kineto_results.experimental_event_tree()
    assert ours(trace.ops[0]) == next(theirs(root) for root in roots if root.name == "step")
    assert trace.ops[0].peak_bytes == trace.peak("cpu").bytes


def test_scopes_may_end_out_of_order():
    first, second = torch.profiler.record_function("a"), torch.profiler.record_function("b")
    with torchmem.record() as trace:
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        torch.empty(3)
        second.__exit__(None, None, None)
        torch.empty(3)
    assert [op.parent and op.parent.name for op in trace.ops] == [None, "a", "b", None]


def test_worker_threads_of_an_op_are_charged_to_it():
    x = torch.randn(16, 8, 32, 32, dtype=torch.float64)
    model = nn.Sequential(nn.Conv2d(8, 8, 3).double())
    torch.set_num_threads(4)
    try:
        with torchmem.record(model) as trace:
            model(x).sum().backward()
    finally:
        torch.set_num_threads(1)
    assert all(allocation.op and allocation.line for allocation in made(trace, "cpu"))


def test_without_stacks():
    with torchmem.record(stacks=False) as trace:
        torch.ones(BIG)
    assert (trace.peak("cpu").line, trace.peak("cpu").op) == (None, "aten::ones")
    assert sizes(trace.peak("cpu"), "line")["(no stack)"] == 4 * BIG


def test_lines_of_a_long_function_that_jumps_back():
    body = "".join(f"    if turn != {n % 3}:\n\n        torch.empty(1)\n" for n in range(400))
    with torchmem.record() as trace:
        exec(compile("for turn in range(3):\n" + body, "long.py", "exec"))
    expected = [f"long.py:{3 * n + 4}" for turn in range(3) for n in range(400) if turn != n % 3]
    assert [allocation.line for allocation in made(trace, "cpu")] == expected
