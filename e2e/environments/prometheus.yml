# Checks the metrics, the dashboard and the alert rules.
channels: [conda-forge, nodefaults]
dependencies:
  - prometheus
