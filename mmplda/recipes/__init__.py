"""What ``adapt``, ``demo`` and ``check`` share across the tasks."""
