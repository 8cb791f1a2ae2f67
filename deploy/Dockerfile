# From the root of the checkout: docker build --file deploy/Dockerfile --target cpu --tag pipit .
ARG BASE=python:3.11-slim-bookworm
# Pipit's extras, between commas.
ARG EXTRAS=tracing

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/* \
    && python -m venv /opt/pipit
ENV PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
# Pipit reads this list when it advises to add an extra.
ARG EXTRAS
RUN echo "$EXTRAS" >/opt/pipit/image-extras

FROM build AS build-cpu
ARG EXTRAS
# For the extra `torch`: an index with a CPU build. pip's default one has the CUDA build, several GB
# larger. Only torch comes from it, since it may lack the pinned versions of what torch needs.
ARG TORCH_INDEX
RUN case "$EXTRAS" in *torch*) \
        /opt/pipit/bin/pip install --constraint constraints.txt \
            ${TORCH_INDEX:+--no-deps --index-url "$TORCH_INDEX"} torch ;; \
    esac
COPY . .
RUN /opt/pipit/bin/pip install --constraint constraints.txt "./deploy/light[$EXTRAS]"

FROM build AS build-cuda
ARG EXTRAS
RUN /opt/pipit/bin/pip install --constraint constraints.txt torch
COPY . .
# With torch the kernels are optional to pip, so only the import shows that they were built.
RUN /opt/pipit/bin/pip install --constraint constraints.txt ".[$EXTRAS]" \
    && /opt/pipit/bin/python -c 'import pipit_model.kernels.cpu._native'

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --create-home pipit && install --directory --owner pipit /models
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
COPY --from=build-cuda /opt/pipit /opt/pipit
USER root
# Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/* \
    && python -c 'import torch, triton; assert torch.version.cuda, "pip chose a CPU build"'
USER 10001
ENV PIPIT_DEVICE=cuda \
    TRITON_CACHE_DIR=/models/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=build-cpu /opt/pipit /opt/pipit
