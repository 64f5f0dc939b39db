"""Two models on the same images: ``mmplda compare``, and the end of ``adapt``."""
