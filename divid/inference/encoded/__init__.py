"""A video as a model has read it, its file, and the hash that ties it to that model."""
