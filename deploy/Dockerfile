# One image for Beam's workers and for the Flex Template's launcher. Build it from the project's root:
#   docker build -f deploy/Dockerfile -t IMAGE .
FROM python:3.11-slim

# This tag must be the version of apache-beam in requirements.txt.
COPY --from=apache/beam_python3.11_sdk:2.78.0 /opt/apache/beam /opt/apache/beam
COPY --from=gcr.io/dataflow-templates-base/python311-template-launcher-base \
    /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

# rasterio's wheel needs expat, which the slim image lacks.
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/shardmill
COPY requirements.txt ./
RUN pip install --no-cache-dir -r requirements.txt
COPY setup.py pyproject.toml README.md ./project/
COPY beam_jobs project/beam_jobs
COPY transforms project/transforms
COPY schemas project/schemas
COPY shardmill project/shardmill
RUN pip install --no-cache-dir --no-deps ./project && pip check

COPY deploy/flex_main.py ./
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/shardmill/flex_main.py

# Workers start here. Dataflow starts a template's launcher by its own path.
ENTRYPOINT ["/opt/apache/beam/boot"]
