"""Tables and pictures, written as JSON and as one self-contained page."""
