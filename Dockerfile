# `umbel serve` on the native kernels. Models are downloaded into /data, so give that a volume.
FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY src src
RUN python -m venv /opt/umbel && /opt/umbel/bin/pip install --no-cache-dir ".[documents]"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/umbel /opt/umbel
RUN useradd --uid 10001 --home-dir /data --create-home --skel /dev/null umbel
USER 10001
WORKDIR /data
ENV PATH=/opt/umbel/bin:$PATH HOME=/data UMBEL_HOST=0.0.0.0 UMBEL_PORT=8000 UMBEL_LOG_FORMAT=json
VOLUME /data
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['UMBEL_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["umbel"]
CMD ["serve"]
