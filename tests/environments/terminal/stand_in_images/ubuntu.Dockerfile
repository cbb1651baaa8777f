# Stands in for Terminal-Bench's Ubuntu image, where no registry can be reached.
FROM forkgym/debian:trixie
RUN apt-get update && apt-get install -y --no-install-recommends python3 curl
WORKDIR /app
