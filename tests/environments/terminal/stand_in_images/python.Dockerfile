# Stands in for Terminal-Bench's image with Python 3.13, where no registry can be reached.
FROM forkgym/debian:trixie
RUN apt-get update && apt-get install -y --no-install-recommends python3 curl
WORKDIR /app
RUN apt-get install -y --no-install-recommends python3-pip python3-venv python-is-python3 \
    && rm /usr/lib/python3.13/EXTERNALLY-MANAGED
