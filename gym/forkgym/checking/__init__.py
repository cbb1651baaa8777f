"""What `gym check` asks of an environment, through the host that would serve it."""
