# From the repository's root:
#   docker build -f docker/Dockerfile -t sextus:cpu .
#   docker build -f docker/Dockerfile -t sextus:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim-trixie AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0

# torch's wheels hold the CUDA libraries, and the container runtime mounts the driver.
FROM python:3.11-slim-trixie AS cuda
# Triton builds its launchers with a C compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu130
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
# Naming the device makes a missing GPU an error, where `auto` would take the CPU.
ENV SEXTUS_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
RUN useradd --uid 10001 --user-group --home-dir /tmp --no-create-home sextus \
    && install -d -o sextus -g sextus /models /bundles
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src
ENV HOME=/tmp \
    HF_HOME=/models \
    SEXTUS_HOST=0.0.0.0 \
    SEXTUS_PORT=8000
USER 10001
VOLUME /models
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import httpx, os; httpx.get(f'http://127.0.0.1:{os.environ[\"SEXTUS_PORT\"]}/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["sextus"]
CMD ["serve"]
