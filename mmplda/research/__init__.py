"""Sweeps and their reports, the PLDA paper's analyses, and the benchmark."""
