"""The steps of a job, each usable without the others."""
