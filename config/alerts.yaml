# Alert rules for Prometheus. docs/operations.md says what to do about each.
groups:
  - name: throughline
    rules:
      - alert: ThroughlineServiceDown
        expr: throughline_store_up == 0 or throughline_broker_up == 0
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} cannot write to its store or its broker" }
      - alert: ThroughlineNotReady
        expr: throughline_ready == 0 and throughline_store_up == 1 and throughline_broker_up == 1
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} is not doing its job" }
      - alert: ThroughlineLogDamaged
        expr: throughline_damaged_entries > 0
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} has met entries that cannot be read" }
      - alert: ThroughlineBacklogHigh
        expr: max by (job) (throughline_queue_depth / throughline_queue_limit) > 0.1 or max by (job) (throughline_queue_bytes / throughline_queue_bytes_limit) > 0.1
        for: 5m
        labels: { severity: critical }
        annotations: { summary: Events are accepted faster than they are stored }
      - alert: ThroughlineRelayBehind
        expr: max by (job) (throughline_outbox_stalled) == 1 or max by (job) (throughline_outbox_lag) > 100000
        for: 5m
        labels: { severity: critical }
        annotations: { summary: Facts are not reaching the broker }
      - alert: ThroughlineSubscriberFailing
        expr: min by (job, subscriber) (throughline_subscriber_failing == 1 and throughline_subscriber_backlog > 0)
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The subscriber {{ $labels.subscriber }} is not taking its facts" }
      - alert: ThroughlineBackupBehind
        expr: max by (job) (throughline_backup_failing) == 1 or max by (job) (throughline_backup_lag_seconds) > 120
        for: 5m
        labels: { severity: critical }
        annotations: { summary: The backup lacks recent events }
      - alert: ThroughlineErasureHeldUp
        expr: max by (job) (throughline_erasure_held_up) == 1
        for: 1h
        labels: { severity: warning }
        annotations: { summary: An erasure cannot finish }
      - alert: ThroughlineDeadLetters
        expr: sum by (job, reason) (increase(throughline_events_parked_total[15m])) > 0
        labels: { severity: warning }
        annotations: { summary: "Messages were parked as {{ $labels.reason }}" }
      - alert: ThroughlineTaskRestarted
        expr: throughline_task_restarts_total > 0
        labels: { severity: warning }
        annotations: { summary: "The task {{ $labels.task }} has died on {{ $labels.instance }}" }
