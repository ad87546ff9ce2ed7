"""The reader of /proc and control groups, on made-up trees and on the real ones."""

import ctypes
import resource
import threading
import time
from pathlib import Path

import pytest
from support import run_python
from torchmem._core import host

MIB = 1 << 20
MEMINFO = "MemTotal:  8388608 kB\nMemFree:  1024 kB\nMemAvailable:  4194304 kB\n"


def version_2(group, limit, used=0, reclaimable=0):
    stat = f"active_file 7\ninactive_file {reclaimable}\n"
    files = {"memory.max": limit, "memory.current": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/{group}/{name}": text for name, text in files.items()}


def version_1(group, limit, used, reclaimable):
    stat = f"inactive_file 7\ntotal_inactive_file {reclaimable}\n"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{group}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("groups", "files", "expected_mib"),
    [
        ("0::/job", version_2("job", "max", 5 * MIB), (4096, 8192)),
        ("0::/job", version_2("job", 100 * MIB, 70 * MIB, 30 * MIB), (60, 100)),
        ("0::/job", version_2("job", 100 * MIB, 101 * MIB), (0, 100)),
        (
            "0::/pod/job:1",
            version_2("pod/job:1", 100 * MIB, 10 * MIB) | version_2("pod", 200 * MIB, 150 * MIB),
            (50, 100),
        ),
        ("0::/not/mounted/here", version_2(".", 64 * MIB, 4 * MIB), (60, 64)),
        ("5:cpu:/a\n4:cpuset,memory:/b", version_1("b", 90 * MIB, 50 * MIB, 10 * MIB), (50, 90)),
        ("4:memory:/b", version_1("b", 2**63 - 4096, 50 * MIB, 0), (4096, 8192)),
        (f"1:name={'x' * 9000}:/\n0::/job", version_2("job", 32 * MIB), (32, 32)),
    ],
    ids=range(8),
)
def test_the_tightest_limit_applies(tmp_path, groups, files, expected_mib):
    for name, text in (files | {"proc/meminfo": MEMINFO, "proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.usable_memory(str(tmp_path)) == tuple(size * MIB for size in expected_mib)


def test_without_proc_the_kernel_still_gives_the_totals(tmp_path):
    available, total = host.usable_memory(str(tmp_path))
    assert 0 < available <= total and total >= host.usable_memory()[1]


def test_resident_memory_is_the_kernels():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    now, highest = host.resident_bytes()
    assert now == pytest.approx(pages * resource.getpagesize(), abs=8 * MIB) and highest >= now


def test_the_age_of_a_process_lies_within_its_life():
    start = time.monotonic()
    source = (
        "import time; time.sleep(0.1); from torchmem._core import host; print(host.process_age())"
    )
    age = float(run_python(source).stdout)
    assert 0.1 <= age <= time.monotonic() - start + 0.02  # The kernel counts in steps of 10 ms.


def test_threads_are_listed_by_the_kernels_names():
    def list_under_a_name(names):
        ctypes.CDLL(None).prctl(15, b"known name")  # PR_SET_NAME
        names += host.thread_names()

    (thread := threading.Thread(target=list_under_a_name, args=(names := [],))).start()
    thread.join()
    assert names.count(b"known name") == 1 < len(names)
