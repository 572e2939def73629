"""Frames in high resolution on demand: a question's shortlist, and keyframes from their own pass."""
