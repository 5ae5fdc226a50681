# For `serve run` and `serve deploy`. Every node needs convserve[ray] in Ray's own environment.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: convserve
    route_prefix: /
    import_path: service.ray_serve.app:build
    args:
      # Those of `convserve serve`.
      arguments: hf:microsoft/resnet-50 --l2-pinning auto
    # Each GPU that the cluster has at the start gets a replica. For another number:
    # deployments:
    #   - name: convserve
    #     num_replicas: 2
    #     ray_actor_options: { num_gpus: 1 }
