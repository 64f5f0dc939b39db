# Supervised training on the target's labels, which `adapt` reads as the source.
_base_ = "source-only.py"
