"""Hooks for checkpointing, logging and monitoring between steps."""
