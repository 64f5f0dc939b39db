"""All code that reads the attributes of mmdet's models, besides ``mmplda.det.trace``."""
