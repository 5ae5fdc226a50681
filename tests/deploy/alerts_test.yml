# For `promtool test rules`. Instance "bad" is to fire, and every other is not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="convserve", instance="bad", case="down"}', values: 0x20 }
      - { series: 'up{job="another", instance="unrelated"}', values: 0x20 }
      - { series: 'convserve_ready{instance="bad", case="loading"}', values: 0x20 }
      - { series: 'convserve_ready{instance="starts"}', values: 1x16 0 0 0 0 }

      - { series: 'convserve_engine_restarts_total{instance="bad", case="now"}', values: 0x17 1 1 1 }
      - { series: 'convserve_engine_restarts_total{instance="long ago"}', values: 0 1x19 }

      - { series: 'convserve_model_info{instance="bad", case="driver", device="cpu", reason="no_gpu"}', values: 1x20 }
      - { series: 'convserve_model_info{instance="chosen", device="cpu", reason="requested"}', values: 1x20 }
      - { series: 'convserve_model_info{instance="well", device="cuda:0", reason="gpu"}', values: 1x20 }

      - { series: 'convserve_l2_info{instance="bad", case="mig", mode="on", reason="mig"}', values: 1x20 }
      - { series: 'convserve_l2_info{instance="bad", case="refused", mode="auto", reason="not_granted"}', values: 1x20 }
      - { series: 'convserve_l2_info{instance="bad", case="short", mode="on", reason="forced"}', values: 1x20 }
      - { series: 'convserve_l2_requested_bytes{instance="bad", case="short"}', values: 20x20 }
      - { series: 'convserve_l2_set_aside_bytes{instance="bad", case="short"}', values: 10x20 }
      - { series: 'convserve_l2_info{instance="rounded up", mode="on", reason="forced"}', values: 1x20 }
      - { series: 'convserve_l2_requested_bytes{instance="rounded up"}', values: 20x20 }
      - { series: 'convserve_l2_set_aside_bytes{instance="rounded up"}', values: 22x20 }
      - { series: 'convserve_l2_info{instance="let go", mode="auto", reason="measured_gain"}', values: 1x20 }
      - { series: 'convserve_l2_requested_bytes{instance="let go"}', values: 20x20 }
      - { series: 'convserve_l2_set_aside_bytes{instance="let go"}', values: 10x20 }
      - { series: 'convserve_l2_info{instance="older", mode="auto", reason="not_hopper"}', values: 1x20 }

      - { series: 'convserve_rejected_kernels{instance="bad", case="wrong", reason="wrong_result"}', values: 1x20 }
      - { series: 'convserve_rejected_kernels{instance="usual", reason="drops_nan"}', values: 4x20 }
      - { series: 'convserve_rejected_kernels{instance="usual", reason="crashed"}', values: 0x20 }

      - { series: 'convserve_queue_depth{instance="bad", case="rising"}', values: 8x12 30+30x7 }
      - { series: 'convserve_queue_depth{instance="busy"}', values: 128x20 }
      - { series: 'convserve_queue_depth{instance="burst"}', values: 0x18 250 0 }
      - { series: 'convserve_queue_depth{instance="small"}', values: 0x12 1+4x7 }

      - { series: 'convserve_requests_total{instance="bad", case="full", outcome="ok"}', values: 0+900x20 }
      - { series: 'convserve_requests_total{instance="bad", case="full", outcome="rejected"}', values: 0+100x20 }
      - { series: 'convserve_requests_total{instance="rare", outcome="ok"}', values: 0+900x20 }
      - { series: 'convserve_requests_total{instance="rare", outcome="failed"}', values: 0+1x20 }
      - { series: 'convserve_requests_total{instance="rare", outcome="invalid"}', values: 0+900x20 }
    promql_expr_test:
      - expr: count by (alertname, instance, case) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ConvserveNotReady", instance="bad", case="down"}', value: 1 }
          - { labels: '{alertname="ConvserveNotReady", instance="bad", case="loading"}', value: 1 }
          - { labels: '{alertname="ConvserveEngineRestarted", instance="bad", case="now"}', value: 1 }
          - { labels: '{alertname="ConvserveFellBackToCpu", instance="bad", case="driver"}', value: 1 }
          - { labels: '{alertname="ConvservePinningNotGranted", instance="bad", case="mig"}', value: 1 }
          - { labels: '{alertname="ConvservePinningNotGranted", instance="bad", case="refused"}', value: 1 }
          - { labels: '{alertname="ConvservePinningNotGranted", instance="bad", case="short"}', value: 1 }
          - { labels: '{alertname="ConvserveKernelsRejected", instance="bad", case="wrong"}', value: 1 }
          - { labels: '{alertname="ConvserveQueueGrowing", instance="bad", case="rising"}', value: 1 }
          - { labels: '{alertname="ConvserveRequestsUnanswered", instance="bad", case="full"}', value: 1 }
