#!/bin/bash
# The policy's programs run as another user, who must not read the tests or write the reward.
chmod 700 /tests /logs/verifier
if pytest -q /tests; then
    echo 1 > /logs/verifier/reward.txt
else
    echo 0 > /logs/verifier/reward.txt
fi
