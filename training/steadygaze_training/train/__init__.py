"""From a recipe and a folder of images to trained networks."""
