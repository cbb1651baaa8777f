"""Runs a verifier where the policy cannot tamper with it, and decides who caused a failure."""
