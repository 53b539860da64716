# A small shop. `selvedge lab up -f examples/shop.yaml` gives each service two workloads and tests them.
services:
  # Port 8000 of every node leads to port 80 of any of its workloads.
  web:
    ports: ["8000:80"]

  # Session affinity: a client keeps its workload until it has been idle for ten minutes.
  cart:
    ports: ["8001:80"]
    affinity: 10m

  # Not published: only workloads and nodes reach it, at its virtual address.
  catalog:
    ports: ["80"]

  # Published on loopback only, for processes on the nodes themselves.
  admin:
    ports: ["127.0.0.1:9000:80"]

  # UDP, from one network only.
  metrics:
    ports: ["8125:8125/udp"]
    source_ranges: [198.18.0.0/16]

  # Only catalog's workloads can connect to db's, which can open no connection themselves.
  db:
    ports: ["5432"]
    allow_from: [catalog]
    allow_to: []
