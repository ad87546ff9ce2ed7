"""Children are followed however they are started, and behave as they do without us."""

import sys

import pytest
import torchmem
from job_support import MIB, marked_line, run_job, write_job
from support import run, run_torchmem

TRAINING = """
    import multiprocessing as mp, subprocess, sys, torch

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

    def train(leaks):
        model, kept = torch.nn.Linear(8, 4096), []
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(30):
            out = model(torch.ones(64, 8))  # here
            out.sum().backward()
            optimizer.step()
            if leaks:
                kept.append(out.detach())

    if sys.argv[1:] == ["child"]:
        train(True)
    elif __name__ == "__main__":
        START
        train(False)
"""
PROCESS = "p = mp.get_context({!r}).Process(target=train, args=[1]); p.start(); p.join()"
STARTS = {
    "fork": PROCESS.format("fork"),
    "spawn": PROCESS.format("spawn"),
    "shell": "subprocess.run(f'{sys.executable} -u job.py child', shell=True)",
}


@pytest.mark.parametrize("start", STARTS)
def test_a_leaking_child_is_named_with_its_line_and_holder(tmp_path, start):
    ran, report = run_job(tmp_path, TRAINING.replace("START", STARTS[start]))
    (site,) = report["growth"]["sites"]
    assert (site["line"], site["holder"]) == (marked_line(TRAINING), "`kept[*]`")
    assert (site["bytes_per_step"], site["keeping_line"]) == (MIB, marked_line(TRAINING) + 4)
    assert f"a step in {site['process']}," in ran.stderr
    (group,) = [one for one in report["host"]["processes"] if one["name"] == site["process"]]
    assert group["tensor_peaks"]["cpu"] > 30 * MIB
    if start != "fork":
        assert torchmem.load(group["file"]).peak().bytes == group["tensor_peaks"]["cpu"]


def test_a_child_that_settles_does_not_hide_a_leak_of_the_same_name(tmp_path):
    source = """
        import multiprocessing as mp, time, torch
        torch.set_num_threads(1)

        def work(size, settles):
            model, kept = torch.nn.Linear(8, 8), []
            for step in range(150 if settles else 30):
                model(torch.ones(8))
                if step < 30:
                    kept.append(torch.ones(size))
                if step == 30:
                    other_has_ended.wait()

        other_has_ended = mp.Event()
        jobs = [(1 << 18, True), (1 << 10, False)]
        both = [mp.get_context("fork").Process(target=work, args=a, name="same") for a in jobs]
        for process in both:
            process.start()
            time.sleep(0.4)
        both[1].join(), time.sleep(0.3), other_has_ended.set(), both[0].join()
    """
    _, report = run_job(tmp_path, source)
    assert [site["bytes_per_step"] for site in report["growth"]["sites"]] == [4096]


def test_one_process_can_be_asked_for(tmp_path):
    source = """
        import subprocess, sys, torch
        ask = "import sys, time; time.sleep(0.3); print('torchmem' in sys.modules)"
        subprocess.run([sys.executable, "-c", ask])
    """
    ran, report = run_job(tmp_path, source, "--no-children")
    assert ran.stdout == "False\n" and report["host"]["processes"][0]["growth"] is None


def test_a_launcher_without_torch_reports_its_children(tmp_path):
    write_job(tmp_path, TRAINING, "train.py")
    write_job(tmp_path, "import os, sys; os.system(f'{sys.executable} train.py child')")
    assert "Held by `kept[*]`" in run_torchmem("run", "job.py", cwd=tmp_path).stderr


WORKERS = """
    import time, torch
    from torch.utils.data import DataLoader

    class Lines(torch.utils.data.Dataset):
        def __init__(self):
            self.lines = [f"{i:07} " * 120 for i in range(COUNT)]  # here
        def __len__(self):
            return 64
        def __getitem__(self, index):
            lines = self.lines[index * COUNT // 64 : (index + 1) * COUNT // 64]
            return torch.tensor([float(sum(map(len, lines)))])

    model, data = torch.nn.Linear(1, 1), Lines()
    for epoch in range(EPOCHS):
        for batch in DataLoader(data, num_workers=2, multiprocessing_context="fork"):
            model(batch)
            time.sleep(PAUSE)
"""


def workers(count, epochs, pause):
    return WORKERS.replace("COUNT", count).replace("EPOCHS", epochs).replace("PAUSE", pause)


def test_workers_of_every_epoch_fold_into_one_row_and_leave_no_files(tmp_path):
    _, report = run_job(tmp_path, workers("64", "5", "0"))
    groups = [(one["name"], one["count"]) for one in report["host"]["processes"]]
    assert groups == [("DataLoader workers", 10)]
    assert report["growth"]["sites"] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.py", "job.tmem"]


def test_another_library_s_loader_workers_fold_into_that_row(tmp_path):
    source = """
        import multiprocessing, types, torch
        from torch.utils.data._utils import worker

        def load(number):
            worker._worker_info = types.SimpleNamespace(id=number, num_workers=3)
            torch.ones(1000).sum()

        for number in range(3):
            process = multiprocessing.get_context("fork").Process(target=load, args=(number,))
            process.start()
            process.join()
    """
    _, report = run_job(tmp_path, source)
    groups = [(one["name"], one["count"]) for one in report["host"]["processes"]]
    assert groups == [("DataLoader workers", 3)]


def test_pages_copied_on_write_are_named_with_their_objects(tmp_path):
    ran, report = run_job(tmp_path, workers("100_000", "1", "0.02"))
    site = report["growth"]["sites"][0]
    assert (site["memory"], site["line"]) == ("copied pages", marked_line(WORKERS))
    assert site["holder"] == "`data.lines[*]`" and "copied on write" in ran.stderr
    assert 60 * MIB < report["host"]["processes"][0]["copied_bytes"] < 200 * MIB


def test_a_child_that_is_not_followed_is_counted_and_denies_an_all_clear(tmp_path):
    source = """
        import subprocess, sys, torch
        model = torch.nn.Linear(8, 8)
        for _ in range(20):
            model(torch.ones(8))
        grow = "import time; [(b'x' * (4 << 20), time.sleep(0.05)) for _ in range(40)]"
        subprocess.run([sys.executable, "-S", "-c", grow])
    """
    _, report = run_job(tmp_path, source)
    (group,) = report["host"]["processes"]
    assert group["growth"] is None and group["peak_bytes"] == pytest.approx(165 * MIB, rel=0.1)
    assert report["growth"]["verdict"] != "steady"


COMMANDS = """
    import os, subprocess, sys, threading
    STATE = '''
    import os, sys
    print(sys.argv, sys.orig_argv[1:], sys.path[0], sys.flags, sorted(os.environ))
    print(sorted(globals()), type(__loader__))
    print(sorted(n for n in sys.modules if "torchmem" not in n))
    open("followed", "a").write(str(int("torchmem" in sys.modules)))
    sys.exit(1 / (len(sys.argv) - 3) > 0)
    '''
    open("state.py", "w").write(STATE)
    for name, line in [("direct", sys.executable), ("by_env", "/usr/bin/env python")]:
        open(name, "w").write(f"#!{line}\\n{STATE}")
        os.chmod(name, 0o755)
    python = sys.executable
    environment = {"PATH": os.path.dirname(python)}
    for command in [
        [python, "state.py", "a b", "'"],
        [python, "-uB", "-W", "ignore", "-Xutf8", "-m", "state", "-c"],
        [python, "-I", "-c", STATE, "a", "b"],
        ["./direct", "a"],
        ["./by_env"],
        "python state.py 'a b' | /bin/cat",
        [python, "-S", "state.py"],
        [python, "-uc", STATE],
        "A=1 python state.py",
        [python, "missing.py"],
        ["/usr/bin/env"],
    ]:
        done = subprocess.run(command, shell=isinstance(command, str), env=environment)
        print(done.returncode, flush=True)
    print(subprocess.run([python, "state.py"], close_fds=False).returncode, flush=True)
    threading.stack_size((32 if sys.version_info < (3, 14) else 52) << 10)  # The least allowed.
    small = threading.Thread(target=lambda: print(subprocess.call("echo hi", shell=True)))
    small.start(), small.join()
    os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
    print(subprocess.call([python, "-c", "import json"]))
"""


def test_children_behave_as_they_do_under_python(tmp_path):
    write_job(tmp_path, COMMANDS)
    plain = run(sys.executable, "job.py", cwd=tmp_path)
    (tmp_path / "followed").unlink()
    ours = run_torchmem("run", "job.py", cwd=tmp_path)
    assert ours.stdout == plain.stdout and ours.stderr.startswith(plain.stderr)
    assert (tmp_path / "followed").read_text() == "1" * 6 + "0" * 3 + "1"
