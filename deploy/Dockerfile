# From the root of the checkout: docker build --file deploy/Dockerfile --target cpu --tag pipit .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
# An index with a CPU build of torch. pip's default index has the CUDA build, several GB larger.
# Only torch comes from it, since it may lack the pinned versions of what torch needs.
ARG TORCH_INDEX
COPY constraints.txt .
RUN python -m venv /opt/pipit \
    && /opt/pipit/bin/pip install --constraint constraints.txt \
        ${TORCH_INDEX:+--no-deps --index-url "$TORCH_INDEX"} torch
COPY . .
# Pipit's extras, between commas. It reads their list when it advises to add one.
ARG EXTRAS=tracing
# The kernels are optional to pip, so only the import shows that they were built.
RUN /opt/pipit/bin/pip install --constraint constraints.txt ".[$EXTRAS]" \
    && echo "$EXTRAS" >/opt/pipit/image-extras \
    && /opt/pipit/bin/python -c 'import pipit_model.kernels.cpu._native'

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --create-home pipit && install --directory --owner pipit /models
COPY --from=build /opt/pipit /opt/pipit
COPY deploy/healthcheck.py /opt/pipit/
# A published port needs every interface, so `serve` asks for a key or --no-auth.
ENV PATH=/opt/pipit/bin:$PATH \
    PIPIT_HOST=0.0.0.0 \
    HF_HOME=/models/huggingface \
    PIPIT_CACHE_DIR=/models/packed \
    HF_HUB_DISABLE_TELEMETRY=1
USER 10001
WORKDIR /models
VOLUME /models
EXPOSE 8000 50051
# The first start downloads the models.
HEALTHCHECK --start-period=10m CMD ["python", "/opt/pipit/healthcheck.py", "1"]
ENTRYPOINT ["pipit"]
CMD ["serve"]

# torch brings the CUDA libraries, and the container runtime brings the driver.
FROM runtime AS cuda
USER root
# Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/* \
    && python -c 'import torch, triton; assert torch.version.cuda, "TORCH_INDEX gave a CPU build"'
USER 10001
ENV PIPIT_DEVICE=cuda \
    TRITON_CACHE_DIR=/models/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
ENV PIPIT_DEVICE=cpu
