#!/bin/bash
set -eu
echo '{"port": 8080, "log": "/var/log/notes/access.log"}' > /app/settings.json
mkdir -p /var/log/notes
nohup python3 /app/server.py > /dev/null 2>&1 &
until curl -s localhost:8080 > /dev/null; do sleep 0.1; done
