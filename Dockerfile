FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates git nodejs npm \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml requirements.lock README.md /source/
COPY adapters /source/adapters
COPY broker /source/broker
COPY config /source/config
COPY policies /source/policies
RUN pip install --no-cache-dir -c /source/requirements.lock '/source[a2a,cluster]' && rm -r /source

RUN useradd --create-home --uid 10001 broker && install -d -o broker -m 700 /srv/broker/data
USER broker
WORKDIR /srv/broker

# The CLI agents to build in, such as "claude-code codex".
ARG AGENTS=""
RUN if [ -n "$AGENTS" ]; then broker install $AGENTS; fi

VOLUME /srv/broker/data
EXPOSE 8080
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
ENTRYPOINT ["broker"]
CMD ["serve", "--host", "0.0.0.0"]
