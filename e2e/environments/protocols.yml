# Runs the MQTT and STOMP clients.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.15
  - pip
  - pip:
      - paho-mqtt==2.2.0
      - stomp.py==9.0.0
