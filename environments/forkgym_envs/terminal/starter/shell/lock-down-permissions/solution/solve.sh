#!/bin/bash
set -eu
cd /app/deploy
find . -type d -exec chmod 755 {} +
find . -type f -print0 | while IFS= read -r -d '' file; do
    if [ "$(head -c 2 "$file")" = '#!' ]; then chmod 755 "$file"; else chmod 644 "$file"; fi
done
find secrets -type d -exec chmod 700 {} + -o -type f -exec chmod 600 {} +
