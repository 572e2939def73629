"""What is said in a video: its subtitles, or else what Whisper hears."""
