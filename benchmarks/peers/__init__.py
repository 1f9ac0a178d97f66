"""The servers that steadygaze is timed against."""
