"""From a question, as a caller gives it, to cases in token ids."""
