# Two images, chosen by --target: `coordinator` and `node`. `make images` builds both.
#
#   --build-arg BASE_IMAGE=...     any Debian-like image with python3 (3.11 or later) and its venv module
#   --secret id=ca,src=FILE        the CA bundle for pip, behind a proxy that inspects TLS
#   --build-context wheels=DIR     wheels that pip should consider too
#   --build-arg PIP_NO_INDEX=1     and no others, for a machine with no internet
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM scratch AS wheels
COPY LICENSE /

FROM ${BASE_IMAGE} AS tools
ARG PIP_NO_INDEX=0
ENV PIP_NO_INDEX=${PIP_NO_INDEX} PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_FIND_LINKS=/wheels
# pip lives in a venv of its own, so it reaches neither image.
RUN python3 -m venv /pip && python3 -m venv --without-pip /opt/neurofed \
 && printf '#!/bin/sh\n[ -s /run/secrets/ca ] && export PIP_CERT=/run/secrets/ca\nexec /pip/bin/pip "$@"\n' > /pip/run \
 && chmod +x /pip/run
WORKDIR /source
COPY constraints.txt ./

FROM tools AS package
COPY . .
RUN --mount=type=secret,id=ca --mount=type=bind,from=wheels,target=/wheels \
    /pip/run wheel --no-deps --wheel-dir /dist . \
 && /pip/run --python /opt/neurofed install --no-deps /dist/*.whl

FROM tools AS coordinator-libraries
COPY docker/coordinator-libraries.txt ./
RUN --mount=type=secret,id=ca --mount=type=bind,from=wheels,target=/wheels \
    /pip/run --python /opt/neurofed install --constraint constraints.txt --requirement coordinator-libraries.txt \
 && find /opt/neurofed -path '*/numpy/*' -name tests -prune -exec rm -r {} +

# On Linux, PyPI's torch brings its own CUDA libraries and also runs with no GPU, so one image serves both.
FROM tools AS node-libraries
COPY pyproject.toml ./
RUN --mount=type=secret,id=ca --mount=type=bind,from=wheels,target=/wheels \
    python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > libraries.txt \
 && /pip/run --python /opt/neurofed install --constraint constraints.txt --requirement libraries.txt

FROM ${BASE_IMAGE} AS runtime
ARG VERSION=unknown
ARG REVISION=unknown
LABEL org.opencontainers.image.version=${VERSION} \
      org.opencontainers.image.revision=${REVISION} \
      org.opencontainers.image.licenses=Apache-2.0
# Any user may be given with --user, even one that the image does not know. So /state is open as /tmp is,
# and each party makes a private folder inside it.
RUN install --directory --mode 1777 /state
ENV PATH=/opt/neurofed/bin:${PATH} HOME=/tmp USER=neurofed PYTHONUNBUFFERED=1
COPY docker/healthcheck.py /opt/healthcheck.py
WORKDIR /tmp
USER 10001:10001

FROM runtime AS coordinator
LABEL org.opencontainers.image.title="NeuroFed coordinator" \
      org.opencontainers.image.description="Coordinates federated learning on brain scans. It never sees a scan."
COPY --from=coordinator-libraries /opt/neurofed /opt/neurofed
COPY --from=package /opt/neurofed /opt/neurofed
# Metrics are on the container's own network, and reach no further unless that port is published.
ENV NEUROFED_STATE=/state/coordinator NEUROFED_METRICS=0.0.0.0:9464
VOLUME /state
EXPOSE 7443
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD ["python", "-I", "/opt/healthcheck.py"]
ENTRYPOINT ["neurofed", "coordinator"]

FROM runtime AS node
LABEL org.opencontainers.image.title="NeuroFed node" \
      org.opencontainers.image.description="Trains on a site's BIDS folder, for a NeuroFed federation."
COPY --from=node-libraries /opt/neurofed /opt/neurofed
COPY --from=package /opt/neurofed /opt/neurofed
ENV NEUROFED_STATE=/state/node NEUROFED_DATA=/data NEUROFED_METRICS=127.0.0.1:9465 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /state
# At the first start, indexing a large dataset on network storage can take minutes.
HEALTHCHECK --interval=30s --timeout=10s --start-period=10m CMD ["python", "-I", "/opt/healthcheck.py"]
ENTRYPOINT ["neurofed", "node"]
