"""Assigns each file under a root one role: image, label, class table, split list, or skipped."""
