# The Python web frameworks and servers of e2e/handlers, and their type stubs.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.15
  - pip
  - pip:
      - django==6.1.4
      - django-stubs==6.1.4
      - fastapi==0.171.0
      - gunicorn==27.0.1
      - uvicorn==0.59.1
