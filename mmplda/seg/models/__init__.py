"""Segmentation networks that mmseg lacks."""
