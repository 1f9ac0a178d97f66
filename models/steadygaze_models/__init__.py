"""The bundles that ship with steadygaze, one folder each."""
