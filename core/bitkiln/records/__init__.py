"""Plain data that every other group shares."""
