"""Runs a script or a module in this process, as `python` would.

This is loaded before the program starts, so it imports nothing that `python` would not have.
"""

import _frozen_importlib as bootstrap
import _frozen_importlib_external as external
import _io
import builtins
import marshal
import os
import sys

from torchmem._core.interpreter import call_as_first_frame
from torchmem._run.children import Family
from torchmem._run.imports import working_directory
from torchmem._run.supervisor import Supervisor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType


class _Program:
    def __init__(self, command: list[str]) -> None:
        """`command` is what would follow `python`."""
        self._module = command.pop(1) if command[0] == "-m" else None
        self._source = command.pop(1) if command[0] == "-c" else None
        self._file = os.path.join(working_directory(), command[0])
        sys.argv = command
        if self._source is not None:
            self.directory = ""
        elif self._module is not None:
            self.directory = working_directory()
        elif external.PathFinder._path_importer_cache(self._file):  # type: ignore[attr-defined]
            self.directory, self._module = self._file, "__main__"  # A directory or a zip archive.
        else:
            self.directory = os.path.dirname(os.path.realpath(self._file))

    def _execute(self) -> None:
        if not sys.flags.safe_path or self._module == "__main__":
            sys.path.insert(0, self.directory)
        main = sys.modules["__main__"] = type(sys)("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):  # Later ones make a module's annotations on demand.
            vars(main).update(__annotations__={})
        if self._module is not None:
            run_module = __import__("runpy")._run_module_as_main
            call_as_first_frame(run_module, self._module, self._module != "__main__")
            return
        if self._source is not None:
            vars(main).update(__loader__=bootstrap.BuiltinImporter)
            call_as_first_frame(_compile_command(self._source), vars(main))
            return
        with _io.open_code(self._file) as file:
            source = file.read()
        if source.startswith(external.MAGIC_NUMBER):
            loader: object = external.SourcelessFileLoader("__main__", self._file)
            code = marshal.loads(source[16:])
        else:
            loader = external.SourceFileLoader("__main__", self._file)
            code = compile(source, self._file, "exec", dont_inherit=True)
        vars(main).update(__file__=self._file, __cached__=None, __loader__=loader)
        call_as_first_frame(code, vars(main))

    def run(self) -> BaseException | None:
        """Runs the program and waits for its threads. Prints and returns what it raised."""
        ending: BaseException | None = None
        try:
            self._execute()
        except BaseException as error:
            ending = _without_our_frames(error)
        if ending is not None and not isinstance(ending, SystemExit):
            ending = _show(ending)
        if isinstance(ending, SystemExit):
            # As Python does, drop the SystemExit now, which frees the variables of its frames.
            code, ending = ending.code, None
            if code is not None and not isinstance(code, int):
                _write_error(f"{code}\n")
                code = 1
            ending = SystemExit(code)
        if (threading := sys.modules.get("threading")) is not None:
            try:
                call_as_first_frame(threading._shutdown)
            except BaseException as error:  # Usually Ctrl-C. It does not change the exit status.
                _write_error(f"Exception ignored in: {threading!r}\n")
                sys.__excepthook__(type(error), _without_our_frames(error), error.__traceback__)
        return ending


def _dedent(source: str) -> str:
    """As `python -c` does. Importing textwrap would load modules that the program may shadow."""
    lines = source.split("\n")
    indents = [line[: -len(text)] for line in lines if (text := line.lstrip(" \t"))]
    if not (width := len(os.path.commonprefix(indents))):  # noqa: RUF071
        return source
    return "\n".join(line[width:] if line.strip(" \t") else "" for line in lines)


def _compile_command(source: str) -> "CodeType":
    if sys.version_info >= (3, 14):
        source = _dedent(source)
    code = compile(source, "<string>", "exec", dont_inherit=True)
    if sys.version_info >= (3, 13):  # Tracebacks show the command's lines.
        register = __import__("linecache")._register_code
        with_code = register.__code__.co_varnames[0] == "code"
        register(code if with_code else "<string>", source, "<string>")
    return code


def _without_our_frames(error: BaseException) -> BaseException:
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return error.with_traceback(traceback)


def _write_error(text: str) -> None:
    try:  # noqa: SIM105 (contextlib must not be imported)
        sys.stderr.write(text)
    except Exception:
        pass


def _show(error: BaseException) -> BaseException:
    """Calls sys.excepthook. Returns the error, or the SystemExit if the hook raised one."""
    details = sys.last_type, sys.last_value, sys.last_traceback = (
        type(error),
        error,
        error.__traceback__,
    )
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    try:
        call_as_first_frame(sys.excepthook, *details)
    except SystemExit as request:
        return request
    except BaseException as failure:
        _write_error("Error in sys.excepthook:\n")
        sys.__excepthook__(type(failure), _without_our_frames(failure), failure.__traceback__)
        _write_error("\nOriginal exception was:\n")
        sys.__excepthook__(*details)
    return error


def main() -> int:
    """The arguments are a role with its options, and then what would follow `python`."""
    settings, *command = sys.argv[1:]
    role, options = settings.split(" ", 1)
    sys.orig_argv = [*sys.orig_argv[: -len(sys.argv)], *command]
    family, program = Family(role, options, command), _Program(command)
    supervisor = Supervisor(family, options, program.directory)
    ending = program.run()
    try:
        ending = supervisor.finish(ending)
    except Exception as error:  # The exit status must stay the program's.
        _write_error(f"torchmem: no report: {str(error) or 'there is no memory left for it'}\n")
    if isinstance(ending, KeyboardInterrupt):
        # Python exits by SIGINT only if we re-raise. We have printed the error, so mute the hook.
        hook = sys.excepthook
        sys.excepthook = lambda *exception: setattr(sys, "excepthook", hook)
    if isinstance(ending, KeyboardInterrupt | SystemExit):
        raise ending
    return 0 if ending is None else 1
