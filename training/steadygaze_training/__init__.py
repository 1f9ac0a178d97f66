"""The offline half of steadygaze: networks, attacks and export. It needs PyTorch."""
