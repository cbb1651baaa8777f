#!/bin/bash
set -eu
cat > /etc/profile.d/acme.sh <<'END'
export PATH="$PATH:/opt/acme/bin"
export ACME_REGION="${ACME_REGION:-north}"
END
