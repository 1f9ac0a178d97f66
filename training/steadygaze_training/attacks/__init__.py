"""Batched attacks behind one interface; see `base`."""
