"""Apart from the encoders, so that code which only decodes video can name it without importing torch."""


class ModelError(ValueError):
    """A model has failed. It must never be taken for a fault of the video that it was shown."""
