# docker build -t macs-deploy .                    for NVIDIA GPUs from Turing on, with driver 580 or later
# docker build -t macs-deploy:cpu --target cpu .   for any other machine

FROM python:3.12.11-slim-bookworm AS cpu
COPY . /src
RUN python3 -m venv /opt/macs \
    && /opt/macs/bin/pip install --no-cache-dir --constraint /src/serving/constraints.txt /src
ENV PATH=/opt/macs/bin:$PATH
RUN useradd --uid 10001 --create-home macs && install -d -o macs /data
USER 10001
WORKDIR /data
ENTRYPOINT ["macs-deploy"]
CMD ["--help"]

# The image refuses a driver that is older than its CUDA, and 13.0 is the last that suits driver 580.
FROM nvidia/cuda:13.0.2-runtime-ubuntu24.04 AS gpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends "python3-venv=3.12.*" \
    && rm -rf /var/lib/apt/lists/*
# Add train for adapt and finetune.
ARG EXTRAS=tensorrt,cluster
COPY . /src
RUN python3 -m venv /opt/macs \
    && /opt/macs/bin/pip install --no-cache-dir --constraint /src/serving/constraints.txt \
        "/src[$EXTRAS]"
# PyTorch looks up the user's name, and an id given with --user has none.
ENV PATH=/opt/macs/bin:$PATH MACS_CACHE=/cache USER=macs
# Anyone may write to the cache, because --user usually replaces this account.
RUN useradd --uid 10001 --create-home macs && install -d -o macs /data && install -d -m 1777 /cache
USER 10001
VOLUME /cache
WORKDIR /data
ENTRYPOINT ["macs-deploy"]
CMD ["--help"]
