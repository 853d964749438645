# See docs/docker.md.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/tokenlane
ENV PATH=/opt/tokenlane/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# torch is most of the download, so it comes before the source, in a layer that seldom changes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt .
RUN pip install --index-url "$TORCH_INDEX" "$(grep -o '^torch==[^ ]*' constraints.txt)"

COPY . .
# The build goes on when the kernels fail to compile, so look for them.
RUN pip install -c constraints.txt '.[mcp,otel,postgres]' \
    && ls /opt/tokenlane/lib/python*/site-packages/tokenlane/engine/backends/cpu/kernels/_portable*.so

FROM ${BASE}
# On a GPU, Triton needs "gcc libc6-dev".
ARG PACKAGES=""
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 $PACKAGES \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home tokenlane \
    && install -d -o tokenlane -g tokenlane /models /data
COPY --from=build /opt/tokenlane /opt/tokenlane
ENV PATH=/opt/tokenlane/bin:$PATH HF_HOME=/models XDG_CACHE_HOME=/models/cache XDG_DATA_HOME=/data
# A number, since Kubernetes cannot tell whether a name is root's.
USER 10001
WORKDIR /data
VOLUME ["/models", "/data"]
EXPOSE 8000
# The first start downloads the model. Unlike urllib, http.client heeds no proxy in the environment.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tokenlane", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
