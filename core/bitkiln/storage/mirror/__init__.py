"""A job's downloads."""
