"""Many prompts: files of them, and stored results."""
