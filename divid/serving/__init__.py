"""`divid serve`: OpenAI's chat completions on videos, with continuous batching, and a page to try it on."""
