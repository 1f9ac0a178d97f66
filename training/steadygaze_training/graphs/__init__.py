"""Build a bundle's fp32 ONNX graph from its networks' own graphs. Nothing here needs PyTorch."""
