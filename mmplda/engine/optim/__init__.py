"""Optimiser wrappers and learning rate schedules."""
