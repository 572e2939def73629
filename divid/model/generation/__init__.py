"""What answering needs beyond one forward pass: encoding a video, `generate`'s hooks, the decode step."""
