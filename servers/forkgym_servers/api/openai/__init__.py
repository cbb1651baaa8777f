"""What the routes in OpenAI's shapes share: their bodies, and the writing of their replies."""
