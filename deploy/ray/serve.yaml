# serve run deploy/ray/serve.yaml --address ADDRESS
# Ray listens on every interface whatever this file says, so each node needs a key in
# PIPIT_API_KEY. Read docs/deployment.md first.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1  # 0.0.0.0 behind a load balancer
  port: 8000
grpc_options:
  port: 50051
  grpc_servicer_functions: [pipit_server.ray_serve.proxy.add_services]
logging_config:
  enable_access_log: false
applications:
  - name: pipit
    route_prefix: /
    import_path: pipit_server.ray_serve.application:build
    # `models`, and flags of `pipit serve`. A replica reserves `threads` cores, and a GPU if the
    # cluster has any. Setting `ray_actor_options` below would replace both.
    args:
      models: [openai-community/gpt2, digits]
      threads: 2
    deployments:
      - name: Pipit
        max_queued_requests: 1024
        graceful_shutdown_timeout_s: 25
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 32
          # Adds replicas also when streams slow each other past `target_token_seconds`.
          policy: {policy_function: "pipit_server.ray_serve.scaling:policy"}
          upscale_delay_s: 10
          downscale_delay_s: 300
        # Requests with the same session id go to the same replica, and so to its prefix cache.
        request_router_config:
          request_router_class: ray.serve.experimental.consistent_hash_router.ConsistentHashRouter
