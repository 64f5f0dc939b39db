"""Decodes images, volumes and videos, and converts their values to 8-bit RGB."""
