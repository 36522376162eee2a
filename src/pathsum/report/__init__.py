"""Answers as rows and facts, and as tables that a person can read."""
