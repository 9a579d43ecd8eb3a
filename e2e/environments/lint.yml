# The linters and type checkers of .ci/run.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.15
  - cargo-deny
  - shellcheck
  - pip
  - pip:
      - mypy==2.5.0
      - pika==1.5.2
      - ruff==0.17.8
