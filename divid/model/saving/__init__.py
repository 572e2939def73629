"""What goes beside the weights when a model or an adapter is saved, so that its folder opens by itself."""
