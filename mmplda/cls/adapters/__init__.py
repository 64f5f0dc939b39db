"""All code that reads the attributes of mmpretrain's models."""
