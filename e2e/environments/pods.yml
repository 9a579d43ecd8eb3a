# Installs the chart on a node that runs pods.
channels: [conda-forge, nodefaults]
dependencies:
  - kubernetes-node=1.34
  - kubernetes-helm
