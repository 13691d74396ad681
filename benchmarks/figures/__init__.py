"""Every quality figure of the README and the manual. `make benchmarks` runs this package."""
