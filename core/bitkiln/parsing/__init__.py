"""Reading options as people type them."""
