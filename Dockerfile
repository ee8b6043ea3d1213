# Three targets: cpu (the default, and the coordinator's), cuda and vulkan. See docs/deployment.md.
FROM python:3.13-slim-trixie AS base

FROM base AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /source
RUN python -m venv /opt/layerline \
    && /opt/layerline/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[discovery]'

# The extra brings CUDA's compiler and cuBLAS, and NVIDIA's container toolkit lends the driver.
FROM build AS build-cuda
ARG CUDA=13
RUN /opt/layerline/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[cuda${CUDA}]"

FROM base AS runtime
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/cache/layerline layerline \
    && install -d -o layerline -g layerline /var/cache/layerline /var/lib/layerline /run/layerline
ENV PATH=/opt/layerline/bin:$PATH \
    HOME=/var/cache/layerline \
    LAYERLINE_CACHE_DIR=/var/cache/layerline \
    LAYERLINE_STATE_DIR=/var/lib/layerline \
    LAYERLINE_HEALTH=127.0.0.1:7473
VOLUME ["/var/cache/layerline", "/var/lib/layerline"]
EXPOSE 7470 7471 7472 8080
# A worker that has joined, or else a coordinator that answers. Its first start may download a model.
HEALTHCHECK --interval=15s --timeout=15s --start-period=30m --start-interval=2s \
    CMD ["sh", "-c", "layerline health 127.0.0.1:7473 || layerline health --alive"]
USER 10001:10001
ENTRYPOINT ["layerline"]
CMD ["--help"]

FROM runtime AS cuda
COPY --from=build-cuda /opt/layerline /opt/layerline
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Mesa drives AMD's and Intel's GPUs.
FROM runtime AS vulkan
USER root
RUN apt-get update && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers vulkan-tools \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001
COPY --from=build /opt/layerline /opt/layerline

FROM runtime AS cpu
COPY --from=build /opt/layerline /opt/layerline
