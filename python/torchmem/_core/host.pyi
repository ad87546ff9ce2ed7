def usable_memory(root: str = "", /) -> tuple[int, int]:
    """Available and total bytes, within the limits of this process's control groups."""

def resident_bytes() -> tuple[int, int] | None:
    """The process's resident memory now, and at its highest. None where /proc is not mounted."""

def process_age() -> float | None:
    """Seconds since this process started. None where /proc is not mounted."""

def thread_names() -> list[bytes]:
    """The names that the kernel has for this process's threads."""
