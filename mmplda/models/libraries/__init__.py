"""Whole networks of other libraries as students."""
