"""The steps between a decoder layer's products, each in one launch."""
