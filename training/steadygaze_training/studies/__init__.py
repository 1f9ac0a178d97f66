"""`steadygaze study`: the two papers' experiments. Each module has `run(lab)`, which gives its report's blocks."""
