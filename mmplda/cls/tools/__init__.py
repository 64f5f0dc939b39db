"""What the commands need for this task. ``mmplda.cls.spec`` collects it."""
