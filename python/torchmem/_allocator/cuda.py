"""The Python side of the CUDA allocator: checks before installing, and shared tensors' handles."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchmem._allocator import spills
from torchmem._allocator.headers import Interface, find_headers, read_interface
from torchmem._base.errors import UnsupportedError
from torchmem._core import cuda_allocator

_WORDS_FOR_ON = ("1", "y", "yes", "t", "true", "on")


@functools.cache
def _interface() -> Interface:
    import torch

    return read_interface(find_headers(Path(torch.__file__).parent))


def check(indices: set[int | None], plain: bool) -> list[int]:
    """Raises whatever `install` would. Returns the GPU indices, with None expanded to all GPUs."""
    import torch

    if torch.version.hip is not None:
        raise UnsupportedError("torchmem's GPU allocator needs CUDA, and this torch is for ROCm")
    if torch.version.cuda is None:
        raise UnsupportedError(f"torch {torch.__version__} was built without CUDA")
    count = torch.cuda.device_count()
    if count == 0:
        raise UnsupportedError("torch finds no CUDA device")
    named = sorted(index for index in indices if index is not None)
    if named and named[-1] >= count:
        raise ValueError(f"there is no cuda:{named[-1]}: the last GPU is cuda:{count - 1}")

    if cuda_allocator.is_installed():
        if plain and not cuda_allocator.is_plain():
            raise RuntimeError("the allocator is already installed, and uses virtual memory")
    elif os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        raise RuntimeError("PYTORCH_NO_CUDA_MEMORY_CACHING=1 forbids a caching allocator")
    else:
        try:
            cuda_allocator.check(_interface())
        except UnsupportedError as error:
            raise UnsupportedError(
                f"cannot replace the CUDA allocator of torch {torch.__version__}: {error}. "
                "The rest of torchmem works with torch's own allocator"
            ) from None
    return list(range(count)) if None in indices else named


def _wants_plain(plain: bool) -> bool:
    return plain or os.environ.get("TORCHMEM_PLAIN", "").strip().lower() in _WORDS_FOR_ON


def check_spilling(plain: bool) -> None:
    if _wants_plain(plain) or cuda_allocator.is_plain():
        raise UnsupportedError("spilling needs virtual memory, so it cannot go with plain mode")
    spills.check_driver()


def install(plain: bool) -> None:
    if not cuda_allocator.is_installed():
        cuda_allocator.install(_interface(), _wants_plain(plain))
        _mark_shared_handles()
        if not cuda_allocator.is_plain():
            # By default NCCL registers the buffers of collectives that a graph captures, and some
            # of its releases then fault on a buffer that spans several pages.
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


class _Handle(bytes):
    """A handle to shared memory whose unpickling prepares the receiving process to open it."""

    def __reduce__(self) -> tuple[Callable[[bytes], bytes], tuple[bytes]]:
        return receive_handle, (bytes(self),)


def receive_handle(handle: bytes) -> bytes:
    """Lets this process open our handles. Pickles refer to this function by name."""
    try:
        cuda_allocator.accept_shared(_interface())
    except UnsupportedError as error:
        raise UnsupportedError(
            f"cannot open a shared CUDA tensor: {error}. The sender can use torch's own way of "
            "sharing with torchmem.install(plain=True) or TORCHMEM_PLAIN=1"
        ) from None
    return _Handle(handle)


def _mark_shared_handles() -> None:
    import torch

    share: Callable[..., tuple[Any, ...]] = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def share_and_mark(storage: torch.UntypedStorage) -> tuple[Any, ...]:
        parts = share(storage)
        return tuple(_Handle(p) if cuda_allocator.is_own_handle(p) else p for p in parts)

    torch.UntypedStorage._share_cuda_ = share_and_mark  # type: ignore[method-assign,assignment]
