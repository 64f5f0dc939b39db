"""Faster R-CNN's proposals, sampling and pooling, in tensors of fixed shapes."""
