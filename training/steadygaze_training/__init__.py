"""The offline half of steadygaze: networks, attacks, training and export. It needs PyTorch."""

# It turns ONNX Runtime's usage reports off, which must happen before any module here loads that.
import steadygaze  # noqa: F401
