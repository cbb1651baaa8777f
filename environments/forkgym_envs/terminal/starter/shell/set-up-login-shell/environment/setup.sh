mkdir -p /opt/acme/bin
printf '#!/bin/sh\necho "acme in $ACME_REGION"\n' > /opt/acme/bin/acme
chmod 755 /opt/acme/bin/acme
