# Generates calls from the sidecar's OpenAPI description.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.15
  - pip
  - pip:
      - schemathesis==4.32.5
