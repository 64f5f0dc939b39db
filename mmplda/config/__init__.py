"""Reads and checks configs."""
