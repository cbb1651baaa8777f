#!/bin/bash
set -eu
cp -r /app/slugs "$(python3 -c 'import site; print(site.getsitepackages()[0])')"
cat > /usr/local/bin/slugify <<'END'
#!/usr/bin/python3
import sys

import slugs

print(slugs.slugify(" ".join(sys.argv[1:])))
END
chmod 755 /usr/local/bin/slugify
