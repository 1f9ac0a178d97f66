"""The memory of recent images, which notices a caller who searches for a wrong answer."""
