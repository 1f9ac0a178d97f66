"""From PyTorch to ONNX: a network's graph, and a defence's shell."""
