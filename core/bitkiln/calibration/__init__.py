"""The calibrated method."""
