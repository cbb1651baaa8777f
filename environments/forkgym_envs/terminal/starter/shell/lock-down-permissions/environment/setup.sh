mkdir -p deploy/{bin,"static files",secrets/old}
printf '#!/bin/sh\necho start\n' > deploy/bin/start
printf 'stop() { :; }\n' > deploy/bin/functions.sh
printf 'Scripts begin like this:\n#!/bin/sh\n' > "deploy/static files/read me.txt"
printf '#!/usr/bin/env python3\n' > deploy/.hook
printf 'not a real key\n' > deploy/secrets/api.key
printf '#!/bin/sh\necho rotate\n' > deploy/secrets/old/rotate.sh
chmod -R 777 deploy
printf 'shared\n' > shared.log && chmod 666 shared.log && ln -s ../shared.log deploy/log
