# The demo's HTTP client.
channels: [conda-forge, nodefaults]
dependencies:
  - curl
