"""The frozen run: linear stages, sources and targets. Nothing here knows a model family."""
