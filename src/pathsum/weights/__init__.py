"""What the weights say with no prompt: low-rank tables, composition and head scores."""
