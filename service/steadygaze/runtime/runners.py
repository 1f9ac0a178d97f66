"""The only wrapper around ONNX Runtime: run a bundle's graph on a batch of pixels."""

import logging
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from ctypes import CDLL
from functools import cache
from io import StringIO
from time import monotonic
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from steadygaze.errors import DeviceError
from steadygaze.imaging.decode import Pixels
from steadygaze.manifest import Device

INPUT, SECOND_INPUT = INPUTS = ("pixels", "second_pixels")
BATCH_AXIS = "batch"
CUDA = "CUDAExecutionProvider"
PROVIDERS: dict[Device, tuple[str, dict[str, str]]] = {
    "cpu": ("CPUExecutionProvider", {}),
    "cuda": (CUDA, {"enable_cuda_graph": "1", "cudnn_conv_algo_search": "HEURISTIC"}),
}
CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
PADDED_SIZES = (1, 4, 16, 64)
MAX_PADDED_PIXELS = 16 * 224 * 224
CPU_BATCH_PIXELS = 8 * 32 * 32
SMALLEST_CPU_BATCH = 2
"""A large network's late layers spend their time reading weights, which two images can share."""
WIDEST = 4
QUIET_SECONDS = 0.5
NO_EVIDENCE = -1e30
SLOWING_OPTIMISERS = ["QDQPropagationTransformer"]
"""This one moves a stem's max pooling to an 8-bit kernel that is much slower, and gives the same result."""

Floats = NDArray[np.float32]
_DEVICE_LOCK = threading.RLock()
log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """The graph's outputs, in order. The shapes are for one image; a batch adds a first axis."""

    probabilities: Floats
    """(classes,), from the deciding view."""
    heatmap: Floats
    """(h, w) in [0, 1], for the likeliest class."""
    view_probabilities: Floats
    """(views, classes), the sentinel's."""
    view_heatmaps: Floats
    """(views, h, w) in [0, 1], the sentinel's, each for its own answer."""
    score: Floats
    shift: Floats
    attenuation: Floats
    reason_scores: Floats
    """(2,): the score from the residual network's signals alone, and from the views' alone."""
    gain: Floats
    """By how much the contrast stretch has multiplied the image's range, and so any perturbation of it."""

    @classmethod
    def of(cls, outputs: Sequence[Floats]) -> "Reading":
        """Some graphs lack the last outputs. All of a three-view flag's score is from the views."""
        score, missing = outputs[cls._fields.index("score")], len(cls._fields) - len(outputs)
        reasons = [np.stack([np.full_like(score, NO_EVIDENCE), score], 1)] if missing > 1 else []
        return cls(*outputs, *reasons, *([np.ones_like(score)] if missing else []))

    def row(self, index: int) -> "Reading":
        return Reading._make([output[index] for output in self])


def join(readings: Sequence[Reading]) -> Reading:
    return Reading(*map(np.concatenate, zip(*readings, strict=True)))


class Runner(Protocol):
    max_batch: int

    def __call__(self, *inputs: Pixels) -> Reading:
        """Read 1 to `max_batch` images. There is a second input if the members have an input rule of their own."""


def fixed_batch(session: Any) -> int | None:
    """The one batch size that a session takes, or None if it takes any."""
    batch = session.get_inputs()[0].shape[0]
    return batch if isinstance(batch, int) else None


def padded(batch: NDArray[Any], size: int | None) -> NDArray[Any]:
    missing = (size or len(batch)) - len(batch)
    return np.concatenate([batch, np.zeros_like(batch, shape=(missing, *batch.shape[1:]))]) if missing else batch


def _session(graph: bytes, device: Device, *, batch: int | None = None, threads: int = 1) -> Any:
    """With `batch`, the batch size is fixed, which lets ONNX Runtime precompute all shapes."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Threads that share a memory arena reuse each other's buffers, which causes cache misses.
    options.enable_cpu_mem_arena = False
    if batch:
        options.add_free_dimension_override_by_name(BATCH_AXIS, batch)
    # Fallback would quietly move a failed GPU session to the CPU, at creation or in a later run.
    session = ort.InferenceSession(
        graph, options, [PROVIDERS[device]], enable_fallback=False, disabled_optimizers=SLOWING_OPTIMISERS
    )
    if session.get_providers()[0] != PROVIDERS[device][0]:
        raise DeviceError("ONNX Runtime could not load CUDA 13 and cuDNN 9; install the cuda extra")
    return session


class CpuRunner:
    """Runs in the calling thread, and any number of threads may share it.

    One thread per batch gives the best throughput. Under light load, one image gets up to `threads` for latency.
    """

    def __init__(self, graph: bytes, *, threads: int = 1) -> None:
        self._narrow = _session(graph, "cpu")
        self._wide = _session(graph, "cpu", batch=1, threads=min(threads, WIDEST)) if threads > 1 else self._narrow
        self._fixed, side = fixed_batch(self._narrow), self._narrow.get_inputs()[0].shape[1]
        self.max_batch: int = self._fixed or max(SMALLEST_CPU_BATCH, CPU_BATCH_PIXELS // side**2)
        self._running: set[int] = set()
        self._crowded_until = 0.0

    def __call__(self, *inputs: Pixels) -> Reading:
        self._running.add(threading.get_ident())
        try:
            if (count := len(inputs[0])) > 1 or len(self._running) > 1:
                self._crowded_until = monotonic() + QUIET_SECONDS
            session = self._wide if monotonic() > self._crowded_until else self._narrow
            feeds = {name: padded(pixels, self._fixed) for name, pixels in zip(INPUTS, inputs, strict=False)}
            return Reading.of([output[:count] for output in session.run(None, feeds)])
        finally:
            self._running.discard(threading.get_ident())


@contextmanager
def _device_turn() -> Iterator[None]:
    """A capture fails if any other thread calls CUDA meanwhile, as another model's would during a reload."""
    if not _DEVICE_LOCK.acquire(timeout=60):
        raise DeviceError("an earlier call to the GPU has hung")
    try:
        yield
    finally:
        _DEVICE_LOCK.release()


class BoundRunner:
    """Exactly `max_batch` images, through buffers that never move. On a GPU it replays a CUDA graph."""

    def __init__(self, graph: bytes, device: Device, batch: int) -> None:
        with _device_turn():
            self._session = _session(graph, device, batch=batch)
            # A graph whose own batch size is fixed keeps that one.
            self.max_batch = batch = fixed_batch(self._session) or batch
            self._binding = self._session.io_binding()
            blank = [np.zeros((batch, *one.shape[1:]), np.uint8) for one in self._session.get_inputs()]
            self._inputs = [ort.OrtValue.ortvalue_from_shape_and_type(one.shape, np.uint8, device) for one in blank]
            for name, buffer in zip(INPUTS, self._inputs, strict=False):
                self._binding.bind_ortvalue_input(name, buffer)
            shapes = {output.name: [batch, *output.shape[1:]] for output in self._session.get_outputs()}
            self._outputs = []
            for name in shapes:
                self._outputs.append(ort.OrtValue.ortvalue_from_shape_and_type(shapes[name], np.float32, device))
                self._binding.bind_ortvalue_output(name, self._outputs[-1])
        # The runtime captures after a few ordinary runs; these get that done before any request.
        for _ in range(4):
            self(*blank)

    def __call__(self, *inputs: Pixels) -> Reading:
        with _device_turn():
            for buffer, pixels in zip(self._inputs, inputs, strict=True):
                buffer.update_inplace(np.ascontiguousarray(pixels))
            self._session.run_with_iobinding(self._binding)
            return Reading.of([output.numpy().copy() for output in self._outputs])

    def __del__(self) -> None:
        # Freeing the session and its buffers calls CUDA too.
        with suppress(DeviceError), _device_turn():
            vars(self).clear()


class PaddedRunner:
    """Pads each batch to the next of a few sizes, because a new size stalls a GPU for up to two seconds.

    CUDA graphs belong to the thread that captured them: create it and call it in one thread.
    """

    def __init__(self, graph: bytes, device: Device, input_size: int) -> None:
        sizes = [size for size in PADDED_SIZES if size == 1 or size * input_size**2 <= MAX_PADDED_PIXELS]
        self._runners: list[BoundRunner] = []
        for size in sizes:
            runner = BoundRunner(graph, device, size)
            if self._runners and runner.max_batch == self._runners[-1].max_batch:
                break
            self._runners.append(runner)
        self.max_batch = self._runners[-1].max_batch

    def __call__(self, *inputs: Pixels) -> Reading:
        count = len(inputs[0])
        runner = next(runner for runner in self._runners if runner.max_batch >= count)
        return Reading(*(output[:count] for output in runner(*(padded(one, runner.max_batch) for one in inputs))))


@cache
def _prepare_cuda() -> None:
    if CUDA not in ort.get_available_providers():
        raise DeviceError("this platform's ONNX Runtime has no CUDA support")
    try:
        CDLL(CUDA_DRIVER)
    except OSError as error:
        raise DeviceError("there is no NVIDIA driver; CUDA needs version 580 or newer") from error
    with redirect_stdout(StringIO()) as complaints:
        ort.preload_dlls()
    if complaints.getvalue():
        log.warning("loading CUDA: %s", complaints.getvalue())


def open_runner(graph: bytes, device: Device, input_size: int, *, threads: int = 1) -> Runner:
    """The fastest way to run a graph on `device`. It never falls back to another device."""
    if device == "cpu":
        return CpuRunner(graph, threads=threads)
    try:
        _prepare_cuda()
        return PaddedRunner(graph, device, input_size)
    except Exception as error:
        # ONNX Runtime's message wraps the driver's error in C++ signatures.
        cause = re.search(r"\w+ failure \d+: [^;]*[^;\s]", str(error))
        raise DeviceError(f"CUDA does not work: {cause[0] if cause else error}") from error
