"""Backbones, necks, weight loading, and the base of the student adapters."""
