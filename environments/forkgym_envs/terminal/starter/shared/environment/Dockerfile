FROM forkgym/debian:bookworm
RUN apt-get update && apt-get install -y --no-install-recommends \
        curl git jq make patch procps python3 python3-pytest sqlite3 xz-utils
RUN git config --system user.name Developer \
    && git config --system user.email developer@example.com \
    && git config --system init.defaultBranch main
COPY . /setup
WORKDIR /app
RUN bash -eu /setup/setup.sh && rm -rf /setup
