"""Image grids, plots and text tables."""
