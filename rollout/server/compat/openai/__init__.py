"""OpenAI's API, with vLLM's spelling of what OpenAI lacks."""
