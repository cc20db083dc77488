site_name: shardmill
site_description: Raw data to sharded TFRecords, with Apache Beam and tf.Transform
site_dir: out/site
strict: true
use_directory_urls: false  # so that the site also works when it is opened as files
exclude_docs: "*.py*"
theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.sections, navigation.footer]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
nav:
  - Home: index.md
  - Install: install.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Your data:
      - guides/videos.md
      - guides/sequences.md
      - guides/audio.md
      - guides/sensors.md
      - guides/har.md
      - guides/sentinel2.md
      - guides/stac.md
      - guides/records.md
      - guides/labels.md
      - guides/own-job.md
  - Training and serving:
      - guides/inspecting.md
      - guides/tensorflow.md
      - guides/pytorch-jax.md
      - guides/other-tools.md
      - guides/preprocessing.md
      - guides/serving.md
  - In production:
      - guides/nightly.md
      - guides/versions.md
      - guides/cluster.md
      - guides/beam.md
  - Reference:
      - Commands and options: reference/commands.md
      - Python API: reference/python.md
      - reference/scaling.md
      - reference/readers.md
      - reference/warnings.md
      - reference/exit-statuses.md
      - reference/reruns.md
      - reference/runners.md
      - reference/stores.md
      - reference/presets.md
      - reference/sentinel2.md
      - reference/format.md
      - performance.md
      - development.md
