import logging
import os
import sys
from argparse import Namespace
from base64 import b64decode
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import steadygaze
from steadygaze.cli.environment import CLIENT_KEY
from steadygaze.cli.escaping import printable
from steadygaze.cli.output import COLUMNS, Line, csv_line, csv_row, json_line, table
from steadygaze.defaults import FAILED_CHECK, SHIPPED
from steadygaze.errors import DataError, ForbiddenError, ParameterError
from steadygaze.imaging.folders import find_images, free_name
from steadygaze.schemas import Answer, Classification, Failure, HeatmapDetail, LabelOnly
from steadygaze.sdk.base import BaseClassifier, Options

log = logging.getLogger(__name__)


def _open_classifier(arguments: Namespace) -> BaseClassifier[Any]:
    if arguments.model == "":
        raise ParameterError("--model is empty")
    if arguments.url is not None:
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        return steadygaze.Client(arguments.url, model=arguments.model, api_key=os.environ.get(CLIENT_KEY))
    rate = arguments.false_alarm_rate
    return steadygaze.Classifier(arguments.model or SHIPPED, device=arguments.device, false_alarm_rate=rate)


def _layout(arguments: Namespace, labels: list[str]) -> tuple[str, Line]:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8" if arguments.csv else None, errors="backslashreplace")
    if arguments.json:
        return "", json_line
    return (csv_row(COLUMNS), csv_line) if arguments.csv else table(labels)


def _files(named: list[Path]) -> tuple[list[Path], int]:
    """The files to classify, and the number of folders that failed. A missing file fails later, as bad files do."""
    paths, faults = [], []

    def unreadable(folder: Path, error: OSError) -> None:
        faults.append(f"{folder}: the folder cannot be read: {error.strerror}")

    for path in named:
        try:
            paths += find_images([path], unreadable) if path.is_dir() else [path]
        except (DataError, OSError) as error:
            faults.append(str(error))
    for fault in faults:
        log.error("steadygaze: %s", printable(fault))
    return paths, len(faults)


def _save_overlay(folder: Path, path: Path, answer: Answer | Failure) -> None:
    if isinstance(answer, Classification) and answer.heatmap and answer.heatmap.image:
        free_name(folder, f"{path.stem}-heatmap", ".jpg").write_bytes(b64decode(answer.heatmap.image.partition(",")[2]))


def run(arguments: Namespace) -> None:
    if arguments.overlays and arguments.heatmap not in (None, "overlay"):
        raise ParameterError("--overlays needs the overlay; leave --heatmap out")
    usual: HeatmapDetail = "overlay" if arguments.json or arguments.overlays else "none"
    heatmap: HeatmapDetail = arguments.heatmap or usual
    options = Options(top_k=arguments.top_k, heatmap=heatmap, false_alarm_rate=arguments.false_alarm_rate)
    paths, failed = _files(arguments.paths)
    if arguments.overlays:
        arguments.overlays.mkdir(parents=True, exist_ok=True)
    flagged = 0
    with _open_classifier(arguments) as classifier, logging_redirect_tqdm():
        if arguments.overlays and not classifier.info.maps:
            raise ParameterError("this model has no heatmaps; leave --overlays out")
        heading, line = _layout(arguments, classifier.info.labels)
        answers = tqdm(classifier.classify_many(paths, **options), total=len(paths), leave=False, disable=None)
        show = answers.write if sys.stdout.isatty() else print
        for place, (path, answer) in enumerate(zip(paths, answers, strict=True)):
            if isinstance(answer, Failure):
                log.error("steadygaze: %s: %s", printable(str(path)), printable(answer.error.detail))
                failed += 1
            elif not isinstance(answer, LabelOnly):
                flagged += answer.flag.flagged
            elif arguments.fail_on_flag or arguments.overlays:
                raise ForbiddenError("this service gives labels only, so there are no flags to check or maps to save")
            if heading and not place:
                show(heading)
            show(line(str(path), answer))
            if arguments.overlays:
                _save_overlay(arguments.overlays, path, answer)
    sys.stdout.flush()
    sys.exit(FAILED_CHECK if flagged and arguments.fail_on_flag else int(failed > 0))
