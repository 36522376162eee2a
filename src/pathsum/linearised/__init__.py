"""A run made linear: its stages, sources and targets. Nothing here knows a model family."""
