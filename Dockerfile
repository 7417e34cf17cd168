ARG PYTHON_IMAGE=python:3.11-slim-bookworm
ARG NODE_IMAGE=node:22-bookworm-slim

FROM ${NODE_IMAGE} AS node

FROM ${PYTHON_IMAGE}

# tini reaps what a sandbox's processes leave to the first process.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates git git-lfs tini \
    && rm -rf /var/lib/apt/lists/*

# Debian's own Node.js is too old for the CLI agents.
COPY --from=node /usr/local /opt/node
ENV PATH=/opt/broker/bin:/opt/node/bin:$PATH BROKER_AGENTS_DIR=/opt/agents

ARG EXTRAS=a2a,cluster,aws,google,azure
COPY pyproject.toml requirements.lock README.md /source/
COPY adapters /source/adapters
COPY broker /source/broker
RUN python -m venv /opt/broker \
    && pip install --no-cache-dir -c /source/requirements.lock "/source[$EXTRAS]" \
    && rm -r /source

# The CLI agents to build in, such as "claude-code codex".
ARG AGENTS=""
RUN if [ -n "$AGENTS" ]; then broker install $AGENTS && rm -rf /root/.npm; fi

RUN useradd --create-home --uid 10001 broker \
    && install -d -o broker -g broker /srv/broker \
    && install -d -o broker -g broker -m 700 /srv/broker/data
# By number, since Kubernetes cannot tell from a name that it is not root.
USER 10001:10001
WORKDIR /srv/broker

VOLUME /srv/broker/data
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
ENTRYPOINT ["tini", "--", "broker"]
CMD ["serve", "--host", "0.0.0.0"]
