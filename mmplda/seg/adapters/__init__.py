"""All code that reads the attributes of mmseg's models."""
