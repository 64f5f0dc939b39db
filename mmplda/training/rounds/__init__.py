"""Self-training in rounds: CBST and CRST."""
