"""A trained model: prediction, evaluation and export."""
