"""Runs a function on an engine. It is captured at its first call, and periodically verified against eager mode."""

import logging
import re
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from noisyrl.errors import RunError, UsageError
from noisyrl.framework.engine.activity import measure_build
from noisyrl.framework.engine.build import BuildError, compile_trace
from noisyrl.framework.engine.dry_run import Function, RestoreTensorsMode, get_storage_id, make_repeatable
from noisyrl.framework.engine.purity import NotTraceableError, UncheckedOneHot, forbid_side_effects, forbid_value_reads
from noisyrl.framework.engine.random_numbers import RandomNumberBuffer, SuppliedRandomNumbers, use_generator
from noisyrl.framework.engine.trace import Trace
from noisyrl.framework.engine.verification import BFLOAT16_PERTURBATION, FLOAT32_PERTURBATION, matches_reference

log = logging.getLogger(__name__)

_VERIFICATION_GROWTH = 4  # calls 1, 4, 16, ... are verified, at negligible cost in a long run
_LAST_BUILD_VERIFICATION = 4  # at call 1 an optimiser's moments are zero, which would hide an error in their decay
_TRACED_TOLERANCE = 1e-5
_COMPILED_TOLERANCE = 1e-2  # fused kernels round differently


class GraphError(RunError):
    """An operator failed inside a graph, whose traceback has no line of the traced code."""


def is_out_of_memory(error: Exception) -> bool:
    """Torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


@dataclass(frozen=True)
class Engine:
    name: str
    may_fall_back: bool = False  # true when `auto` chose it

    def without_compiler(self) -> "Engine":
        """For work that is too small to amortise a build."""
        return Engine("traced", self.may_fall_back) if self.name == "compiled" else self


class Routine:
    """Runs `function`, which takes no arguments: it reads and writes tensors that outlive the call.

    Its random numbers come from `generator`. `watched` names the Python objects that it must leave unchanged.
    `unverified` tensors are too large to copy in a dry run. The function may write only what its next call overwrites.
    """

    def __init__(
        self,
        function: Function,
        engine: Engine,
        generator: torch.Generator,
        label: str,
        watched: dict[str, object],
        unverified: Sequence[Tensor] = (),
        max_repeat_count: int = 1,
    ) -> None:
        self.engine = engine
        self._function = function
        self._generator = generator
        self._label = label
        self._watched = watched
        self._unverified, self._max_repeat_count = unverified, max_repeat_count
        self._call_count = 0
        self._next_verified_call = 1

    def __call__(self, count: int = 1) -> Sequence[Tensor]:
        """Runs the function `count` times, at most `max_repeat_count`, on one refill of the random numbers."""
        self._call_count += 1
        try:
            if self._call_count == self._next_verified_call and self.engine.name != "eager":
                self._next_verified_call *= _VERIFICATION_GROWTH
                with measure_build() if self._call_count == 1 else nullcontext():
                    self._prepare()
            if self.engine.name == "eager":
                with use_generator(self._generator):
                    return make_repeatable(self._function)(count)
            self._random_buffer.refill()
            return self._graph(count)
        except Exception as error:
            self._report_graph_error(error)
            raise

    def _report_graph_error(self, error: Exception) -> None:
        """Raises GraphError if `error` came from generated code, in a normal call or in a verification."""
        filenames = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_generated = any(filename.startswith("<noisyrl ") for filename in filenames)
        if is_generated and not isinstance(error, GraphError) and not is_out_of_memory(error):
            cause = re.sub(r"^kernel_\d+, .*?:\d+, ", "", str(error)).rstrip(".")  # a location in generated C++
            raise GraphError(
                f"The graph of {self._label} raised {type(error).__name__}: {cause}. "
                "Train with train.engine=eager to see the line that raises it."
            ) from error

    def _prepare(self) -> None:
        generator_state = self._generator.get_state()
        try:
            if self._call_count == 1:
                self._capture()
            self._verify_trace()
            if self._call_count == 1 and self.engine.name == "compiled":
                self._graph = compile_trace(self._trace, self._label)
            if self._call_count <= _LAST_BUILD_VERIFICATION and self.engine.name == "compiled":
                self._verify_build()
        except NotTraceableError as reason:
            self._fall_back("eager", f"cannot be traced: {reason.describe_with_location()}")
        except BuildError as reason:
            self._fall_back("traced", f"could not be compiled: {reason}")
            self._graph = self._trace.to_python_function()
        self._generator.set_state(generator_state)  # verification must not advance the generator

    def _capture(self) -> None:
        device = self._generator.device
        # The first call may fill caches, so side effects are checked in the second.
        counter = SuppliedRandomNumbers(device)
        with RestoreTensorsMode(self._unverified), counter, forbid_value_reads(), UncheckedOneHot():
            self._function()
        self._random_buffer = RandomNumberBuffer(self._generator, counter.counts, self._max_repeat_count)
        self._random_buffer.refill()
        with forbid_side_effects(self._watched), RestoreTensorsMode(self._unverified):
            trace = Trace(self._call_with_buffer)
        self._trace = trace  # not in the block above, because this routine may be reachable from `watched`
        unverified_ids = set(map(get_storage_id, self._unverified))
        self._verified_state = [tensor for tensor in trace.state if get_storage_id(tensor) not in unverified_ids]
        self._graph, self._exact = trace.to_python_function(), trace.to_python_function(exact=True)

    def _call_with_buffer(self) -> Sequence[Tensor]:
        with SuppliedRandomNumbers(self._generator.device, self._random_buffer.take_row()), UncheckedOneHot():
            return self._function()

    def _verify_trace(self) -> None:
        # The exact graph rounds as the function does, so the tolerance can be tight.
        state = self._verified_state
        if not matches_reference(self._call_with_buffer, self._exact, state, _TRACED_TOLERANCE, FLOAT32_PERTURBATION):
            raise NotTraceableError("its result depends on something besides its settings and tensors")

    def _verify_build(self) -> None:
        perturbation = BFLOAT16_PERTURBATION if self._trace.has_low_precision else FLOAT32_PERTURBATION
        if not matches_reference(self._graph, self._exact, self._verified_state, _COMPILED_TOLERANCE, perturbation):
            raise BuildError("the build's results differ from those of the Python code")

    def _fall_back(self, name: str, reason: str) -> None:
        if not self.engine.may_fall_back:
            raise UsageError(f"train.engine={self.engine.name}: {self._label} {reason}. Use train.engine={name}.")
        log.warning("Using the %s engine, because %s %s.", name, self._label, reason)
        self.engine = Engine(name, may_fall_back=True)
