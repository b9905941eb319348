# From the repository's root:
#   docker build -f deploy/Dockerfile -t toolway .
#   docker build -f deploy/Dockerfile -t toolway:remote --target remote .   # without Node, git and uv
ARG BASE_IMAGE=python:3.13-slim-bookworm
ARG NODE_IMAGE=node:24-bookworm-slim

FROM ${NODE_IMAGE} AS node


FROM ${BASE_IMAGE} AS tools
RUN apt-get update && apt-get install --yes --no-install-recommends binutils


FROM tools AS gateway
WORKDIR /src
COPY pyproject.toml requirements.lock README.md ./
COPY gateway gateway
# The sentence model of search is checked against its pinned hashes. This can name a mirror of the hub.
ARG HF_ENDPOINT=https://huggingface.co
# Both secrets are optional, for a private index: `ca` is a whole CA bundle, and `pip` a pip.conf.
RUN --mount=type=secret,id=ca,target=/etc/ssl/certs/ca-certificates.crt \
    --mount=type=secret,id=pip,target=/etc/pip.conf \
    export SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt PYTHONDONTWRITEBYTECODE=1 \
    && export PIP_CERT=$SSL_CERT_FILE PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    && python3 -m venv /opt/toolway \
    && /opt/toolway/bin/pip install --no-compile --constraint requirements.lock ".[traces]" \
    && /opt/toolway/bin/pip uninstall --yes hf-xet setuptools pip \
    && /opt/toolway/bin/python -P -m gateway.search.download /opt/toolway/model \
    && rm -r /opt/toolway/model/.cache \
    && chmod -R a+rX /opt/toolway/model
# What the gateway never loads goes: onnxruntime's C library and converters, wordllama's code, NumPy's tests,
# and debugging symbols. NumPy keeps its symbols, because strip can damage the libraries that it bundles.
# The root is read-only, so bytecode is made now, except for large packages that a serving gateway never imports.
RUN cd /opt/toolway/lib/python3*/site-packages \
    && rm -r onnxruntime/capi/libonnxruntime.so.* onnxruntime/quantization onnxruntime/tools \
        onnxruntime/transformers wordllama/algorithms \
    && find numpy -name tests -prune -exec rm -r {} + \
    && find . -name '*.so' ! -path './numpy*' -exec strip --strip-unneeded {} + \
    && python3 -m compileall -q -j 0 -x 'huggingface_hub|fsspec|pygments/lexers' . \
    && mkdir /opt/uv \
    && mv /opt/toolway/bin/uv /opt/toolway/bin/uvx /opt/uv


FROM tools AS launchers
COPY --from=node /usr/local/bin/node /opt/node/bin/node
COPY --from=node /usr/local/lib /opt/node/lib
RUN cd /opt/node \
    && find . -type f \( -path ./bin/node -o -name 'lib*.so*' \) -exec strip --strip-unneeded {} + \
    && rm -rf lib/node_modules/npm/docs lib/node_modules/npm/man \
    && ln -s ../lib/node_modules/npm/bin/npm-cli.js bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js bin/npx \
    && mkdir etc \
    && printf 'update-notifier=false\nfund=false\naudit=false\n' > etc/npmrc
# Git is unpacked and not installed, since its package would bring Perl, which only rare commands use.
# Its servers and translations go too. Vulnerability scanners find its version in status.d.
RUN cd /tmp \
    && apt-get download git \
    && dpkg-deb --extract git_*.deb /git \
    && mkdir -p /git/var/lib/dpkg/status.d \
    && dpkg-deb --field git_*.deb > /git/var/lib/dpkg/status.d/git \
    && cd /git/usr \
    && rm -rf share/doc/git/contrib share/doc/git/changelog* share/locale share/gitweb share/perl5 \
        bin/git-shell bin/scalar \
    && cd lib/git-core \
    && rm -f git-daemon git-http-backend git-imap-send git-shell scalar \
    && ln -sf ../../bin/git git


FROM ${BASE_IMAGE} AS remote
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home toolway \
    && install -d -o toolway -g toolway /cache /state \
    && mkdir /etc/toolway
COPY --from=gateway /opt/toolway /opt/toolway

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


# The default target adds what stdio servers need. Git serves `uvx --from git+...` and the Git server.
FROM remote AS full
USER root
# The libraries are Git's. Maintainer scripts need /sbin, which the gateway's PATH leaves out.
RUN export PATH="$PATH:/usr/sbin:/sbin" \
    && apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap libcurl3-gnutls libexpat1 libpcre2-8-0 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=launchers /git /
COPY --from=launchers /opt/node /opt/node
COPY --from=gateway /opt/uv /opt/toolway/bin
USER 10001:10001
