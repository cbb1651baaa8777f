"""The episode loop, and the advantages of a group of rollouts."""
