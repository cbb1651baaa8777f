"""The environment and the replies with which tests make a run go wrong in one known way."""

import json

from tests.support import ROOT

ORDERS = ROOT / "tests/sample_envs/orders.py"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def turn_of(prompt):
    return prompt.count("<|im_start|>assistant")
