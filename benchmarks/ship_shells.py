"""Trace the shells that ship with the package. Run it after any change to what `FusedDefence` computes."""

import onnx

from steadygaze_training.graphs.building import as_proto
from steadygaze_training.graphs.shell import Design
from steadygaze_training.tracing.shell import trace_shell

if __name__ == "__main__":
    for design in (Design(64), Design(224)):
        onnx.save(as_proto(trace_shell(design)), design.shipped)
