# Any base with Python 3.14 and its venv module will do.
ARG BASE_IMAGE=python:3.14-slim-trixie

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/steadygaze/bin:/usr/local/bin:/usr/bin:/bin
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/steadygaze && pip install --constraint deploy/constraints.txt .

FROM build AS build-cpu
# The CPU-only runtime, of the same version, is hundreds of megabytes smaller.
RUN runtime=$(grep -o '^onnxruntime==[0-9.]*' deploy/constraints.txt) \
    && pip uninstall --yes onnxruntime-gpu && pip install --no-deps "$runtime"

FROM build AS build-gpu
RUN pip install --constraint deploy/constraints.txt '.[cuda]'

FROM ${BASE_IMAGE} AS runtime
# Inside a container, the published ports decide who can connect.
ENV PATH=/opt/steadygaze/bin:/usr/local/bin:/usr/bin:/bin STEADYGAZE_HOST=0.0.0.0 STEADYGAZE_PORT=8000
# `serve imagenet` keeps its download here.
ENV XDG_CACHE_HOME=/cache
RUN install --directory --owner 10001 --group 10001 /cache
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python3", "-c", "import http.client, os; probe = http.client.HTTPConnection('127.0.0.1', int(os.environ['STEADYGAZE_PORT'])); probe.request('GET', '/readyz'); exit(probe.getresponse().status != 200)"]
ENTRYPOINT ["steadygaze"]
CMD ["serve"]

FROM runtime AS gpu
# CUDA comes from NVIDIA's wheels, and the driver from the host.
ENV STEADYGAZE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
COPY --from=build-gpu /opt/steadygaze /opt/steadygaze

FROM runtime AS cpu
ENV STEADYGAZE_DEVICE=cpu
COPY --from=build-cpu /opt/steadygaze /opt/steadygaze
