"""Reads labels in the formats that annotation tools export."""
