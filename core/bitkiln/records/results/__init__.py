"""What the public functions return, other than a plan."""
