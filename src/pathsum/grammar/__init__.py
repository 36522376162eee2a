"""The notation for paths and sites."""
