"""The pipeline that joins the steps, and the public functions."""
