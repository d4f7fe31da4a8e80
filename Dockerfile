# The image for CPUs: docker build --tag warmturn .
# For a GPU, give --build-arg TORCH_INDEX= with PyTorch's index for your CUDA or ROCm, and
# --build-arg BASE=python:3.12. Triton needs a C compiler when it starts, which the slim image lacks.
ARG BASE=python:3.12-slim
FROM python:3.12 AS build
# PyTorch's own index has its CPU build, which is several GB smaller than the default one.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /source
COPY constraints.txt ./
RUN python -m venv /opt/warmturn \
    && /opt/warmturn/bin/pip install --no-cache-dir --constraint constraints.txt --index-url "$TORCH_INDEX" torch
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY src src
# pip goes on without the kernels if they fail to build, so the last command checks for them.
RUN /opt/warmturn/bin/pip install --no-cache-dir --constraint constraints.txt ".[lmcache,redis]" \
    && /opt/warmturn/bin/python -c "from warmturn.kernels.library import libraries; assert libraries()"

FROM $BASE
COPY --from=build /opt/warmturn /opt/warmturn
RUN useradd --uid 10001 --home-dir /data --create-home warmturn
USER 10001
# Models are downloaded into /data/.cache.
WORKDIR /data
ENV PATH=/opt/warmturn/bin:$PATH WARMTURN_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["warmturn"]
CMD ["--help"]
