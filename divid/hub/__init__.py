"""Finding, naming and strictly loading models, their cards, and frozen encoders. Names load on first use."""
