# The oldest release that the chart supports. Its limits on CEL are stricter than later ones.
channels: [conda-forge, nodefaults]
dependencies:
  - kubernetes-server=1.29
