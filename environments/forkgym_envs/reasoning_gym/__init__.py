"""The procedural tasks of the reasoning-gym library."""
