"""Helpers for tests that need a process of their own, or a C program."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
IS_EMULATED = "QEMU_LD_PREFIX" in os.environ


def run(*command, env=None, check=True, timeout=300, **options):
    """Runs a command with `env` added to the environment. A failure shows its output."""
    result = subprocess.run(
        [str(part) for part in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    if check:
        assert result.returncode == 0, f"exit {result.returncode}\n{result.stdout}{result.stderr}"
    return result


def run_python(source, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), **options)


def run_torchmem(*arguments, **options):
    return run(sys.executable, "-m", "torchmem", *arguments, **options)


def torch_segment(device, address, parts, pool=(0, 0)):
    """A segment as torch's snapshots have it. `parts` is each block's size and state."""
    blocks, end = [], address
    for size, state in parts:
        blocks.append({"address": end, "size": size, "requested_size": size, "state": state})
        end += size
    used = sum(size for size, state in parts if state != "inactive")
    return {
        "device": device,
        "address": address,
        "total_size": end - address,
        "stream": 0,
        "allocated_size": used,
        "active_size": used,
        "requested_size": used,
        "segment_type": "large",
        "segment_pool_id": pool,
        "blocks": blocks,
    }


def build_c_program(source, directory, *, sanitizers="address,undefined", uses=("base",), flags=()):
    """Builds tests/c/`source` with the named core directories, or single files, of csrc."""
    if IS_EMULATED:  # The other sanitizers need more control of the addresses than QEMU gives.
        sanitizers, flags = "undefined", (*flags, "-static-libubsan")
    sources = [ROOT / "tests" / "c" / source]
    for name in uses:
        path = ROOT / "csrc" / name
        sources += sorted(path.glob("*.c")) if path.is_dir() else [path]
    program = Path(directory) / f"{Path(source).stem}-{sanitizers.replace(',', '-')}"
    run(
        *os.environ.get("CC", "cc").split(),
        *("-std=c11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-DTM_DEBUG"),
        *(f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", f"-I{ROOT / 'csrc'}"),
        *flags,
        *sources,
        *("-o", program, "-pthread", "-ldl", "-lm"),
    )
    return program


def run_c_program(program, *arguments, **options):
    # The sanitizers of older compilers cannot start under the address randomisation of new kernels.
    can_disable = run("setarch", "-R", "true", check=False).returncode == 0
    return run(*(["setarch", "-R"] if can_disable else []), program, *arguments, **options)


def on_page(result):
    """A result's findings, tiles, cards and views, as its page would have them."""
    from torchmem._document.page import _Section

    return _Section(result._document, "")


def compile_against_torch(source):
    """Checks C++ that includes both torch's headers and ours."""
    import pytest
    import torch

    include = Path(torch.__file__).parent / "include"
    if shutil.which("g++") is None or not (include / "ATen").is_dir():
        pytest.skip("needs g++ and torch's headers")
    flags = ["-std=c++20", "-w", "-fsyntax-only", f"-I{include}", "-iquote", ROOT / "csrc"]
    run("g++", *flags, "-x", "c++", "-", input=source)
