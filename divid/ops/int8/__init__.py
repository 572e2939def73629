"""A vision tower's layers in int8, for inference on a CPU."""
