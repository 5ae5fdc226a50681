# Values for the prometheus-adapter chart. They offer each pod's queue depth to convserve's autoscaler.
rules:
  custom:
    - seriesQuery: convserve_queue_depth{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
