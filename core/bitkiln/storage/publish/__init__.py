"""Putting a finished output into a folder or a Hub repo."""
