#!/bin/bash
set -eu
zcat -f /app/logs/* | awk '$8 ~ /^5/ { print $1 }' | sort | uniq -c | sort -rn |
    awk 'NR <= 3 { print $2, $1 }' > /app/top.txt
