"""The model's routes, in OpenAI's and vLLM's shapes."""
