"""What the commands need for this task. ``mmplda.seg.spec`` collects it."""
