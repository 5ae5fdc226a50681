groups:
  - name: convserve
    rules:
      - alert: ConvserveNotReady
        expr: up{job="convserve"} == 0 or convserve_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has taken no requests for 5 minutes."
          description: It is down, or still loading or tuning. Its log says which.

      - alert: ConvserveEngineRestarted
        expr: increase(convserve_engine_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The engine on {{ $labels.device }} of {{ $labels.instance }} was restarted."
          description: It was killed, stalled, or met a CUDA error. See the server's log, and the kernel's for Xid errors.

      - alert: ConvserveFellBackToCpu
        expr: convserve_model_info{device=~"cpu.*", reason!="requested"}
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} runs on the CPU of {{ $labels.instance }}: {{ $labels.reason }}."
          description: Run `convserve doctor` there, or set --device cpu if that is intended.

      - alert: ConvservePinningNotGranted
        expr: |
          convserve_l2_info{mode="on", reason!="forced"}
          or convserve_l2_info{reason="not_granted"}
          or (
            convserve_l2_info{reason="forced"}
            and ignoring (mode, reason) convserve_l2_set_aside_bytes < convserve_l2_requested_bytes
          )
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} lacks the L2 set-aside that was asked for: {{ $labels.reason }}."
          description: Answers are unaffected. Run `convserve doctor` there, or set --l2-pinning off.

      - alert: ConvserveKernelsRejected
        # Some of cuDNN's engines always drop NaN.
        expr: convserve_rejected_kernels{reason!="drops_nan"} > 0
        labels: { severity: info }
        annotations:
          summary: "The tuner rejected kernels for {{ $labels.model }} on {{ $labels.instance }}: {{ $labels.reason }}."
          description: They are not in use, and the plan names them. If they passed on another card, suspect this one.

      - alert: ConvserveQueueGrowing
        expr: |
          avg_over_time(convserve_queue_depth[2m]) > 64
          and avg_over_time(convserve_queue_depth[2m]) > 1.5 * avg_over_time(convserve_queue_depth[10m] offset 2m)
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The queue for {{ $labels.model }} on {{ $labels.instance }} is growing."
          description: Requests come faster than they are answered, and get 503 at --max-queue. Add replicas.

      - alert: ConvserveRequestsUnanswered
        expr: |
          sum without (outcome) (rate(convserve_requests_total{outcome=~"rejected|failed"}[5m]))
          > 0.01 * sum without (outcome) (rate(convserve_requests_total[5m]))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} on {{ $labels.instance }} are rejected or fail."
          description: Rejections mean overload or timeouts. The log has the failures.
