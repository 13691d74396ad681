"""The page: its tabs, and what they share."""
