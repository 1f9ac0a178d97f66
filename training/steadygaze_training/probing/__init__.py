"""Attacks that search through the service, with its memory of recent images. They see only its answers."""
