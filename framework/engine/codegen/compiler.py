"""Runs the C++ compiler, with the flags that Inductor selects for this platform."""

import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
from torch._inductor import config, cpp_builder, cpu_vec_isa

from noisyrl.framework.engine.cache import get_cache_path, is_intact, write_atomically

_HEADER = "#include <torch/csrc/inductor/cpp_prefix.h>\n#include <c10/util/Unroll.h>\n"
_OPTIONS = {"cpp.vec_isa_ok": True, "cpp.enable_floating_point_contract_flag": "fast"}
_FLAGS = ["-g0", "-fomit-frame-pointer", "-fvisibility=hidden", "-fno-math-errno", "-w"]
# Without the first flag, GCC keeps a matmul's accumulators in memory, at a third of the speed.
_GCC_FLAGS = ["-fno-tree-loop-distribute-patterns", "--param=ggc-min-heapsize=1000000"]
_UNUSED_LIBRARIES = ("torch", "torch_python")  # slow to link


class CompilerError(Exception):
    """The C++ compiler exited with an error."""


class Compiler:
    def __init__(self) -> None:
        options = cpp_builder.CppTorchOptions(cpu_vec_isa.pick_vec_isa(), include_pytorch=False, warning_all=False)
        self._executable = options.get_compiler()
        self._version = cpp_builder.get_compiler_version_info(self._executable)
        flags = [flag for flag in options.get_cflags() if not flag.startswith(("shared", "undefined"))]
        self._flags = [
            *shlex.split(" ".join([*(f"-{flag}" for flag in flags), *options.get_passthrough_args()])),
            *(f"-D{definition.strip()}" for definition in options.get_definitions()),
            *(f"-I{directory}" for directory in options.get_include_dirs()),
            *_FLAGS,
            *(_GCC_FLAGS if cpp_builder.is_gcc() else []),
        ]
        self._link_flags = [
            *shlex.split(" ".join(f"-{flag}" for flag in (*options.get_cflags(), *options.get_ldflags()))),
            *(f"-L{directory}" for directory in options.get_libraries_dirs()),
            *(f"-l{name}" for name in (*options.get_libraries(), "c10") if name not in _UNUSED_LIBRARIES),
        ]
        # Clang rejects a precompiled header if an included file has a new modification time.
        install_time = Path(torch.__file__).stat().st_mtime
        self._header_path = get_cache_path((_HEADER, self._version, self._flags, install_time), ".h")

    @contextmanager
    def precompile_header(self) -> Iterator[None]:
        """Runs in the background of the enclosed block, unless the result is cached."""
        path = self._header_path.with_suffix(".h.gch")
        with suppress(CompilerError), ExitStack() as stack:  # the header also works as plain text
            if not (self._header_path.exists() and is_intact(path)):
                for stale_path in path.parent.glob("*.gch"):  # each takes 150 MB
                    stale_path.unlink(missing_ok=True)
                with write_atomically(self._header_path) as output_path:
                    output_path.write_text(_HEADER)
                output_path = stack.enter_context(write_atomically(path))
                arguments = [*self._flags, "-c", "-x", "c++-header", str(self._header_path)]
                stack.enter_context(self._start_process(arguments, output_path))
            yield

    def build_library(self, sources: Sequence[str], path: Path) -> None:
        """Compiles the `sources` in parallel, with intermediate files beside `path`."""
        object_paths = [path.with_name(f"unit_{index}.o") for index in range(len(sources))]
        with ExitStack() as stack:
            for source, object_path in zip(sources, object_paths, strict=True):
                source_path = object_path.with_suffix(".cpp")
                source_path.write_text(source)
                arguments = [*self._flags, "-include", str(self._header_path), "-c", str(source_path)]
                stack.enter_context(self._start_process(arguments, object_path))
        with self._start_process([*map(str, object_paths), *self._link_flags], path):
            pass

    @contextmanager
    def _start_process(self, arguments: list[str], output_path: Path) -> Iterator[None]:
        """Waits for the compiler on exit. An exception, such as KeyboardInterrupt, kills it and its children."""
        log_path = output_path.with_suffix(".log")
        with log_path.open("wb") as log_file:
            process = subprocess.Popen(
                [self._executable, *arguments, "-o", str(output_path)],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=os.environ | {"TMPDIR": str(output_path.parent)},
                process_group=0,
            )
        try:
            yield
            process.wait()
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a zombie
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            lines = log_path.read_text(errors="replace").splitlines()
            errors = [line for line in lines if "error" in line] or [f"exit status {process.returncode}"]
            raise CompilerError("\n".join([errors[0], *lines]))


@contextmanager
def configure_compiler() -> Iterator[Compiler]:
    """Skips Inductor's probes of instruction sets, which take seconds each. The build itself is the test.

    The extensions that the probes would add, such as AMX, have no float32 instructions.
    """
    with config.patch(_OPTIONS), mock.patch.object(cpu_vec_isa.VecISA, "check_build", return_value=False):
        try:
            cpu_vec_isa.valid_vec_isa_list.cache_clear()
            yield Compiler()
        finally:
            cpu_vec_isa.valid_vec_isa_list.cache_clear()
