"""Serve image classifiers with a robust label, a Grad-CAM map and a tampering flag."""

import os

# ONNX Runtime's builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
