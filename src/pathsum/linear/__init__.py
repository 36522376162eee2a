"""The model made linear: the run that every exact number comes from."""
