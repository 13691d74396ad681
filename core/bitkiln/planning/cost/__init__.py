"""What a job takes in time, memory and disk."""
