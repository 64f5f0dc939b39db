"""A run's files, and the directories that commands write into."""
