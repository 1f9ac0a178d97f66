"""A hash of the evaluation's code, so that cached results are not reused after an attack or the defence changes."""

import ast
import hashlib
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import onnxruntime

LIBRARIES = ("numpy", "pillow", "pyautoattack", "timm", "torch")


class _WithoutProse(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def definitions(module: str, prefix: str = "steadygaze") -> set[str]:
    """The top-level statements of `module`, and of every module under `prefix` that it imports, however indirectly.

    Imports, comments, docstrings and layout are left out, so moving or rewording code changes nothing.
    """
    found: set[str] = set()
    waiting, seen = [module], {module}
    while waiting:
        spec = find_spec(waiting.pop())
        assert spec and spec.origin  # noqa: PT018
        tree = _WithoutProse().visit(ast.parse(Path(spec.origin).read_bytes()))
        found |= {ast.dump(node) for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)}
        imported = {node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        waiting += {name for name in imported if name.startswith(prefix)} - seen
        seen |= imported
    return found


@cache
def code_digest(module: str = "steadygaze_training.evaluation.plan") -> str:
    """A hash of the attacks, the defence, the squeezers and the decoder, and of their libraries' versions."""
    versions = [onnxruntime.__version__, *map(version, LIBRARIES)]
    code = sorted(definitions(module))
    return hashlib.sha256(repr((versions, code)).encode()).hexdigest()
