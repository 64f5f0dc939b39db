"""The self-training method, for any task."""
