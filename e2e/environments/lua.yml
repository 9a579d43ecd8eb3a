# Runs the documented Argo CD health check. Argo CD's interpreter implements Lua 5.1.
channels: [conda-forge, nodefaults]
dependencies:
  - lua=5.1
