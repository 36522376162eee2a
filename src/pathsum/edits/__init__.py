"""Changes to a run of the real model: where they are made, what is put there, and their hooks."""
