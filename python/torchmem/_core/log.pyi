from typing import final

from _typeshed import StrPath
from torchmem._core.following import _Live
from torchmem._core.trace import Trace

@final
class Log:
    def keep_last(self, most_bytes: int, answers_for_whole_run: bool = False, /) -> None: ...
    def stream_to(
        self, path: StrPath, most_backlog_bytes: int, announces_failure: bool, /
    ) -> None: ...
    def start(self) -> None: ...
    def sample_host(self) -> None: ...
    def set_growth(self, verdict: bytes, /) -> None: ...
    def attach(self, kind: str, content: bytes, /) -> None: ...
    def attach_on_sigterm(self, kind: str, content: bytes, /) -> None: ...
    def add_subject(self, model_or_optimizer: object, /) -> int:
        """Makes this log's module paths start at the model. Returns its process-wide number."""
    def want_values(self, is_wanted: bool, /) -> None:
        """Starts or stops recording each call's tensors. Ignored unless the log is recording."""
    def module_number(self, process_number: int, /) -> int:
        """The number that one of the process's modules has in this log's traces."""
    def bound_symbols(self) -> None:
        """Limits the memory that new labels and stacks may take while this log is recording."""
    def frames(self) -> list[tuple[str, int, str]]:
        """Every frame of the stacks that the log has used so far."""
    def stop(self, program_failed: bool = False, /) -> str | None:
        """Returns the path used instead, if another recording was using the requested one."""
    def trace(self) -> Trace: ...
    def live(self) -> _Live: ...
