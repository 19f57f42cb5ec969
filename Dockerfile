# Any base with python3 (3.11 or later) and its venv module will do. A GPU needs no CUDA base: EXTRAS brings the compiler.
ARG BASE=python:3.11.13-slim-bookworm
FROM ${BASE}

# Extras of pyproject.toml, with commas between: s3,cuda13
ARG EXTRAS=s3
COPY pyproject.toml README.md /opt/source/
COPY deploy/pins /opt/source/pins
COPY client /opt/source/client
COPY server /opt/source/server
# The two CUDA extras need different versions of the same packages, so each has a file of pins. `make pins` writes them.
RUN case "${EXTRAS}" in *cuda12*) pins=cuda12 ;; *) pins=cuda13 ;; esac \
    && python3 -m venv /opt/embedshard \
    && /opt/embedshard/bin/pip install --no-cache-dir --disable-pip-version-check \
        --constraint "/opt/source/pins/$pins.txt" "/opt/source[${EXTRAS}]"

# A new volume takes the owner of the folder that it covers. 65534 is `nobody`, as in Prometheus' image, which reads a token.
RUN install -d -o 65534 -g 65534 -m 0700 /var/lib/embedshard /var/lib/embedshard/cache \
    /var/lib/embedshard/data /var/lib/embedshard/checkpoints /var/lib/embedshard/token /var/lib/embedshard/read-token
USER 65534:65534
WORKDIR /var/lib/embedshard

# Kernels are compiled at first use, for the machine that runs them, so the image holds none.
# Google Kubernetes Engine mounts NVIDIA's driver at /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/opt/embedshard/bin:${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    HOME=/var/lib/embedshard/cache \
    NUMBA_CACHE_DIR=/var/lib/embedshard/cache/numba \
    CUPY_CACHE_DIR=/var/lib/embedshard/cache/cupy \
    PYTHONUNBUFFERED=1 \
    EMBEDSHARD_HOST=0.0.0.0 \
    EMBEDSHARD_DATA_DIR=/var/lib/embedshard/data \
    EMBEDSHARD_CHECKPOINT_DIR=/var/lib/embedshard/checkpoints

EXPOSE 7400
ENTRYPOINT ["embedshard"]
CMD ["serve"]
