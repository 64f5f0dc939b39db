"""Trains a student on a stored model's predictions. Importing this package registers its parts."""

from mmplda.distillation import hook, loop
