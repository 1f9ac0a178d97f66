"""What the in-process classifier and the HTTP client have in common."""

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import BinaryIO, Self, TypedDict, Unpack

from pydantic import ValidationError

from steadygaze.errors import ParameterError, SteadygazeError, UnavailableError, first_fault
from steadygaze.imaging.convert import ImageLike, as_file, is_one_image
from steadygaze.schemas import ClassifyOptions, Failure, HeatmapDetail, ModelInfo

FILES_OWN_FAULTS = {400, 413, 415, 422}


class Options(TypedDict, total=False):
    """The API's query parameters."""

    top_k: int
    heatmap: HeatmapDetail
    false_alarm_rate: float | None


class BaseClassifier[Reply](ABC):
    """Any number of threads may share one."""

    def __init__(self, window: int) -> None:
        """`window` is how many images `classify_many` has under way."""
        self._window, self._process, self._closed, self._lock = window, os.getpid(), False, threading.Lock()

    @property
    @abstractmethod
    def info(self) -> ModelInfo:
        """The model's labels, input size and calibration."""

    @abstractmethod
    def _release(self) -> None: ...

    @abstractmethod
    def _start(self, file: BinaryIO, options: ClassifyOptions) -> Future[Reply]: ...

    def classify(self, image: ImageLike, **options: Unpack[Options]) -> Reply:
        """Raises `SteadygazeError`, whose message names the cause and whose `status` is the API's."""
        return self._submit(image, _checked(options)).result()

    def classify_many(self, images: Iterable[ImageLike], **options: Unpack[Options]) -> Iterator[Reply | Failure]:
        """Classify several at a time, in order and in bounded memory. A bad image fails alone."""
        checked, waiting = _checked(options), deque[Future[Reply]]()
        if is_one_image(images):
            raise ParameterError("classify_many takes several images, such as a list of paths; for one, use classify")
        self.info.check_rate(checked.false_alarm_rate)
        try:
            for image in images:
                waiting.append(self._submit(image, checked))
                if len(waiting) >= self._window:
                    yield _outcome(waiting.popleft())
            while waiting:
                yield _outcome(waiting.popleft())
        finally:
            for future in waiting:
                future.cancel()

    def _submit(self, image: ImageLike, options: ClassifyOptions) -> Future[Reply]:
        try:
            file = as_file(image)
        except SteadygazeError as error:
            failed = Future[Reply]()
            failed.set_exception(error)
            return failed
        with self._lock:
            if self._closed or os.getpid() != self._process:
                file.close()
                cause = "it is closed" if self._closed else "its threads stayed in the process that made it"
                raise UnavailableError(f"this {type(self).__name__} cannot classify: {cause}; make a new one")
            future = self._start(file, options)
        future.add_done_callback(lambda _: file.close())
        return future

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked(options: Options) -> ClassifyOptions:
    if "model" in options:
        raise ParameterError("the model is chosen when the classifier or the client is made")
    try:
        return ClassifyOptions.model_validate(options)
    except ValidationError as error:
        raise ParameterError(f"bad option {first_fault(error)}") from None


def _outcome[Reply](future: Future[Reply]) -> Reply | Failure:
    try:
        return future.result()
    except SteadygazeError as error:
        if error.status not in FILES_OWN_FAULTS:
            raise
        return Failure.of(error)
