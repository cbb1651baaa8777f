#!/bin/bash
set -eu
cat > /app/convert.py <<'END'
import csv
import json
import re
import sys


def value(cell):
    return int(cell) if re.fullmatch(r"0|-?[1-9][0-9]*", cell) else cell or None


rows = csv.DictReader(sys.stdin)
print(json.dumps([{name: value(cell) for name, cell in row.items()} for row in rows]))
END
