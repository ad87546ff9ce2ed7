"""The allocator's C tests, under the sanitizers."""

import json

import pytest
from support import build_c_program, run_c_program

USES = (
    *(f"base/{name}.c" for name in ("lock", "map", "own_pages", "stats", "status", "vec")),
    *("alloc", "backend", "os"),
)


@pytest.fixture(scope="module")
def random_test(tmp_path_factory):
    return build_c_program("allocator_random_test.c", tmp_path_factory.mktemp("c"), uses=USES)


def test_random_sequences_match_the_model(random_test):
    seen = json.loads(run_c_program(random_test, "sequences", 0, 12).stdout)
    assert all(seen[key] > 0 for key in ("moves", "out_of_memory", "retries", "restores", "loans"))


def test_every_driver_call_may_fail(random_test):
    seen = json.loads(run_c_program(random_test, "failures", 6, 2).stdout)
    assert seen["failures"] > 500


def test_spilling_matches_the_model_whatever_fails(random_test):
    seen = json.loads(run_c_program(random_test, "sequences", 0, 12, "spill").stdout)
    assert min(seen["spills"], seen["out_of_memory"]) > 100 and seen["returns"] > 20
    seen = json.loads(run_c_program(random_test, "failures", 7, 1, "spill").stdout)
    assert min(seen["spills"], seen["failures"], seen["returns"]) > 500


@pytest.mark.parametrize("subject", ["scenario", "lending", "spilling"])
def test_scenarios(tmp_path, subject):
    run_c_program(build_c_program(f"allocator_{subject}_test.c", tmp_path, uses=USES))


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_threads(tmp_path, sanitizers):
    program = build_c_program(
        "allocator_threads_test.c", tmp_path, sanitizers=sanitizers, uses=USES
    )
    run_c_program(program)
