"""Calls the models that environments ask besides the policy, such as a simulated user or a judge.

The service makes every request, so no episode needs a key or a network.
"""
