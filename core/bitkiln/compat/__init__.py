"""What depends on the installed libraries: optional extras, and every use of a private name."""
