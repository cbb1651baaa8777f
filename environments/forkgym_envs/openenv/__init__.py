"""A running OpenEnv server as an environment."""
