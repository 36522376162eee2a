"""One module for each question, with its result and its table."""
