# From the repository's root: docker build -f deploy/Dockerfile -t toolway .
ARG BASE_IMAGE=python:3.13-slim-bookworm
ARG NODE_IMAGE=node:24-bookworm-slim

FROM ${NODE_IMAGE} AS node

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY gateway gateway
# Both secrets are optional, for a private index: `ca` is a whole CA bundle, and `pip` a pip.conf.
RUN --mount=type=secret,id=ca,target=/etc/ssl/certs/ca-certificates.crt \
    --mount=type=secret,id=pip,target=/etc/pip.conf \
    export PIP_CERT=/etc/ssl/certs/ca-certificates.crt PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    && python3 -m venv /opt/toolway \
    && /opt/toolway/bin/pip install --constraint requirements.lock ".[traces]" \
    && /opt/toolway/bin/pip uninstall --yes pip
# The sentence model of search, checked against its pinned hashes. The argument can name a mirror of the hub.
ARG HF_ENDPOINT=https://huggingface.co
RUN --mount=type=secret,id=ca,target=/etc/ssl/certs/ca-certificates.crt \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt \
    /opt/toolway/bin/python -P -m gateway.search.download /opt/toolway/model \
    && rm -rf /opt/toolway/model/.cache \
    && chmod -R a+rX /opt/toolway/model

FROM ${BASE_IMAGE}
# Git serves `uvx --from git+...` and the Git server of the starter config.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home toolway \
    && install -d -o toolway -g toolway /cache /state \
    && mkdir -p /etc/toolway /opt/node/bin /opt/node/etc \
    && ln -s ../lib/node_modules/npm/bin/npm-cli.js /opt/node/bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js /opt/node/bin/npx \
    && printf 'update-notifier=false\nfund=false\naudit=false\n' > /opt/node/etc/npmrc
COPY --from=node /usr/local/bin/node /opt/node/bin/node
COPY --from=node /usr/local/lib /opt/node/lib
COPY --from=build /opt/toolway /opt/toolway

# The virtual environment comes last, so that an upstream's `python3` is not the gateway's.
ENV PATH=/opt/node/bin:/usr/local/bin:/usr/bin:/bin:/opt/toolway/bin \
    HOME=/cache \
    TOOLWAY_CONFIG=/etc/toolway/config.yaml \
    TOOLWAY_HOST=0.0.0.0 \
    TOOLWAY_SEARCH_MODEL=/opt/toolway/model \
    TOOLWAY_STATE_DIR=/state
USER 10001:10001
WORKDIR /cache
# Nothing else is written to, so the root can be read-only.
VOLUME ["/cache", "/state", "/tmp"]
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=20s \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "-s", "--", "toolway"]
CMD ["serve", "--port", "8000"]
