#!/bin/bash
set -eu
cd /app/site
git merge "$(git log -g --format=%H --grep='Settle the prices' -1)" || true
printf 'Home\nContact\nPricing\n' > menu.txt
git commit -qam "Merge the pricing page"
