"""Many prompts: files of them, their means, and stored results."""
