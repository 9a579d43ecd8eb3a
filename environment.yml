# What `cargo demo` needs. The test bed installs it on first use, and likewise the files in
# e2e/environments when a test first needs one of them.
channels: [conda-forge, nodefaults]
dependencies:
  - rabbitmq-server=4.2
  - etcd
  - kubernetes-server=1.34
  - kubernetes-client=1.34
