# From the repository's root: docker build -f deploy/docker/Dockerfile -t convserve:0.2.0 .
# CUDA's libraries come as wheels, and the container runtime mounts the driver, so the base needs neither.
ARG BASE=debian:12-slim

FROM ${BASE} AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl python3 tini \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
# Empty, for a smaller image that serves on the CPU alone.
ARG EXTRAS=gpu
COPY . /src
RUN python3 -m venv /opt/convserve \
    && /opt/convserve/bin/pip install --no-cache-dir -c /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}"

FROM base
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/convserve --skel /dev/null convserve
COPY --from=build /opt/convserve /opt/convserve
ENV PATH=/opt/convserve/bin:$PATH \
    CONVSERVE_HOST=0.0.0.0 \
    CONVSERVE_CACHE_DIR=/var/lib/convserve \
    HF_HOME=/var/lib/convserve/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME /var/lib/convserve
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=20m \
    CMD curl -fsS --noproxy '*' "http://127.0.0.1:${CONVSERVE_PORT:-8000}/v2/health/ready" || exit 1
# As process 1, the server would ignore SIGTERM while it downloads, and would have to reap orphans.
ENTRYPOINT ["tini", "--", "convserve"]
CMD ["serve"]
