"""The page, the API and the command line: views of the engine in `bitkiln`."""
