"""Segmentation data sets."""
