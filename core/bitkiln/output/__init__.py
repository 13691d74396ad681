"""Writing and checking the files of an output."""
