# On top of compose.yaml, for a machine with no GPU.
services:
  convserve:
    image: convserve:0.2.0-cpu
    build:
      args: { EXTRAS: "" }
    environment:
      CONVSERVE_DEVICE: cpu
    deploy: !reset null
