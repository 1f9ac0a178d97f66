"""The formats in which `steadygaze classify` prints its answers, a line at a time."""

import csv
import json
import re
from collections.abc import Callable, Sequence
from io import StringIO

from steadygaze.cli.escaping import printable
from steadygaze.schemas import Answer, Failure

Line = Callable[[str, Answer | Failure], str]
COLUMNS = (
    "path",
    "label",
    "class_index",
    "confidence",
    "flagged",
    "kind",
    "p_value",
    "model",
    "model_version",
    "error",
    "reasons",
    "unsure",
    "seen",
)
WIDEST_LABEL = 28
# A spreadsheet runs a cell that starts as a formula does. In many languages a semicolon starts a cell too.
FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')


def _cells(path: str, answer: Answer | Failure) -> dict[str, object]:
    if isinstance(answer, Failure):
        return {"path": path, "error": answer.error.detail}
    flag = getattr(answer, "flag", None)
    return {"path": path} | vars(answer) | (vars(flag) | {"reasons": " ".join(flag.reasons)} if flag else {})


def json_line(path: str, answer: Answer | Failure) -> str:
    return json.dumps({"path": path} | answer.model_dump(mode="json"), separators=(",", ":"))


def _inert(cell: object) -> object:
    return FORMULA.sub("'", printable(cell)) if isinstance(cell, str) else cell


def csv_row(cells: Sequence[object]) -> str:
    csv.writer(line := StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(cells)
    return line.getvalue()


def csv_line(path: str, answer: Answer | Failure) -> str:
    cells = _cells(path, answer)
    return csv_row([_inert(cells.get(column)) for column in COLUMNS])


def table(labels: Sequence[str]) -> tuple[str, Line]:
    """The table's heading, and a function that formats each row."""
    width = min(WIDEST_LABEL, max(len(printable(label)) for label in ("(withheld)", *labels)))
    layout = f"{{:{width}}}  {{:>10}}  {{:4}}  {{:11}}  {{:>7}}  {{}}".format

    def line(path: str, answer: Answer | Failure) -> str:
        cells = _cells(path, answer)
        label = "(failed)" if "error" in cells else printable(str(cells["label"] or "(withheld)"))
        confidence = f"{cells['confidence']:.1%}" if "confidence" in cells else ""
        flag = str(cells.get("kind", "")).replace("attention_", "").replace("none", "-").replace("other", "flagged")
        sure = {None: "", False: "yes", True: "no"}[getattr(answer, "unsure", None)]
        return layout(label, confidence, sure, flag, f"{cells['p_value']:.2g}" if flag else "", printable(path))

    return layout("LABEL", "CONFIDENCE", "SURE", "FLAG", "P-VALUE", "FILE"), line
