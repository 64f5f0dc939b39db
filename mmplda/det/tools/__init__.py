"""What the commands need for this task. ``mmplda.det.spec`` collects it."""
