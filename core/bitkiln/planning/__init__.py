"""Deciding what a job will do, from configs and headers alone."""
