"""Running a planned job."""
