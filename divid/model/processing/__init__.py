"""From chat messages and videos to the model's inputs."""
