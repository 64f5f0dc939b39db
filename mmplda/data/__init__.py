"""Finding, checking and reading files. Nothing is ever written beside the data."""
