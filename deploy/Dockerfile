# One image for Beam's workers and for the Flex Template's launcher. Build it from the project's root:
#   docker build -f deploy/Dockerfile -t IMAGE .
# For Dask's scheduler and workers, add `--target dask`, which leaves out Beam's entry point.
FROM python:3.11.14-slim-bookworm AS dask

# This tag must be the version of apache-beam in requirements.txt.
COPY --from=apache/beam_python3.11_sdk:2.78.0 /opt/apache/beam /opt/apache/beam
COPY --from=gcr.io/dataflow-templates-base/python311-template-launcher-base:20260413-rc01 \
    /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

# rasterio's wheel needs expat, which the slim image lacks.
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/shardmill
COPY requirements.txt requirements-dev.txt ./
# The first file has the clients for S3 and GCS too. The second file only pins Dask and its
# dependencies, and nothing else in it is installed.
RUN pip install --no-cache-dir -r requirements.txt -c requirements-dev.txt "dask[distributed]"
COPY setup.py pyproject.toml README.md ./project/
COPY beam_jobs project/beam_jobs
COPY transforms project/transforms
COPY schemas project/schemas
COPY shardmill project/shardmill
RUN pip install --no-cache-dir --no-deps ./project && pip check

COPY deploy/flex_main.py ./
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/shardmill/flex_main.py

# Beam's workers and Dataflow's launcher write to these folders. The user is a number, so that
# Kubernetes can check `runAsNonRoot`.
RUN useradd --create-home --uid 10001 shardmill \
    && install -d -o shardmill /opt/apache/beam-venv /var/log/dataflow /var/opt/google
ARG RUN_AS=10001
USER $RUN_AS
WORKDIR /home/shardmill

FROM dask AS beam
# Workers start here. Dataflow starts a template's launcher by its own path.
ENTRYPOINT ["/opt/apache/beam/boot"]
