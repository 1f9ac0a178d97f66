"""What every peer serves. It has steadygaze's own decoding and drawing, so all do the same work and reply alike."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from io import BytesIO

import numpy as np

from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.decode import Pixels, decode
from steadygaze.inference.answers import Writer
from steadygaze.inference.verdict import Judge
from steadygaze.inference.whole import Whole
from steadygaze.runtime.runners import INPUT, Reading
from steadygaze.schemas import ClassifyOptions

ROUTE = "/v1/classify"


class Work:
    """Files in, JSON replies out. Peers start their workers afresh, so it is configured through variables."""

    def __init__(self) -> None:
        self._bundle = Bundle.open(os.environ["PEER_BUNDLE"])
        self._judge, self._options = Judge(self._bundle, "cpu"), ClassifyOptions()
        graph, threads = os.environ["PEER_GRAPH"], int(os.environ["PEER_THREADS"])
        self._undefended = None
        if graph == "eager":
            from benchmarks.peers.eager import Eager

            self._read: Callable[[Pixels], Reading] = Eager(self._bundle, threads)
        else:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            self._undefended = session if len(session.get_outputs()) == 1 else None
            self._read = lambda pixels: Reading.of(session.run(None, {INPUT: pixels}))

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self._bundle)

    def __call__(self, files: Sequence[bytes]) -> list[bytes]:
        pictures = [decode(BytesIO(file), self._bundle.manifest.input) for file in files]
        pixels = np.stack([picture.pixels for picture in pictures])
        if self._undefended:
            (logits,) = self._undefended.run(None, {"images": pixels.transpose(0, 3, 1, 2) / np.float32(255)})
            return [json.dumps({"label": self._bundle.manifest.labels[index]}).encode() for index in logits.argmax(1)]
        readings = self._read(pixels)
        replies = []
        for index, picture in enumerate(pictures):
            reading = readings.row(index)
            flag = self._judge.flag(reading, picture.arrival, self._bundle.manifest.flag.false_alarm_rate)
            whole = Whole.of([self._judge.judged(picture, self._judge.decided(reading, flag), flag)])
            replies.append(self._writer.describe(whole, self._options).model_dump_json().encode())
        return replies
