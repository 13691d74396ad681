"""Opening the model that a job starts from."""
