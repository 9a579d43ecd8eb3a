# Runs the AMQP clients that are not ours, and the Python example.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.15
  - pip
  - pip:
      - pika==1.5.2
      - python-qpid-proton==0.40.0
