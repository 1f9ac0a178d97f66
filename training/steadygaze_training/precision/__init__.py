"""Lower a graph's backbones to int8 or fp16. Nothing here needs PyTorch."""
