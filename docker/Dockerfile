# Both images. From the repository's root:
#   docker build --file docker/Dockerfile --tag nudgeflow:cpu .
#   docker build --file docker/Dockerfile --build-arg VARIANT=gpu --tag nudgeflow:gpu .
# docs/containers.md covers the CPU build of torch, private indexes and proxies.

# Any Debian or Ubuntu whose python3 is 3.11 or later. CUDA's libraries come in wheels, and the driver from the host.
ARG BASE=debian:12.12-slim

# Wheels to install from, besides the index. Replace this stage with `--build-context wheels=FOLDER`.
FROM scratch AS wheels
COPY LICENSE /

FROM ${BASE}
ARG VARIANT=cpu

# Triton compiles its launchers at run time, so the GPU image has a compiler. NCCL needs libibverbs for RDMA.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates git openssh-client python3 python3-venv tini \
        $(test "$VARIANT" = cpu || echo g++ python3-dev libibverbs1 ibverbs-providers) \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --user-group nudgeflow \
    && install --directory --owner nudgeflow --mode 1777 /workspace /home/nudgeflow /home/nudgeflow/.cache \
    && python3 -m venv /opt/nudgeflow
ENV PATH=/opt/nudgeflow/bin:$PATH

COPY pyproject.toml constraints.txt /src/
COPY docker/install docker/${VARIANT}.txt /src/docker/
RUN --mount=type=bind,from=wheels,target=/run/wheels \
    --mount=type=secret,id=pip.conf \
    --mount=type=secret,id=ca.crt \
    /src/docker/install "$VARIANT"

COPY . /src/
RUN pip install --no-cache-dir --no-deps --no-index --no-build-isolation /src && rm -rf /src && pip check

# USER and HOME serve libraries that look up the account, which fails under any other uid.
ENV USER=nudgeflow HOME=/home/nudgeflow LANG=C.UTF-8 PYTHONUNBUFFERED=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells the container nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["tini", "--"]
CMD ["nudgeflow", "--help"]
