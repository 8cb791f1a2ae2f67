groups:
  - name: pipit
    rules:
      # With no pod at all there is no target, and so no `up` to be 0.
      - alert: PipitDown
        expr: absent(up{job="pipit"}) or up{job="pipit"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with $labels.instance }}{{ . }} does not answer scrapes.{{ else }}No instance of Pipit is left to scrape.{{ end }}

      - alert: PipitEngineRestarted
        expr: increase(pipit_engine_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.instance }} was restarted. Its log has the cause."

      # Bad input is the caller's fault, and a full queue has an alert of its own.
      - alert: PipitFailingRequests
        expr: >-
          sum by (model) (rate(pipit_requests_total{outcome=~"internal|unavailable|deadline_exceeded"}[5m]))
          / sum by (model) (rate(pipit_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail or run out of time."

      - alert: PipitRefusingRequests
        expr: >-
          sum by (model) (rate(pipit_requests_total{outcome="overloaded"}[5m]))
          / sum by (model) (rate(pipit_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests find the queue full."

      - alert: PipitQueueStanding
        expr: min_over_time(pipit_requests_waiting[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model }} never empties. Add replicas."

      # Streams slow each other long before any has to wait. --target-token-seconds sets the bar.
      - alert: PipitSaturated
        expr: avg_over_time(pipit_inter_token_load_ratio[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has too many streams for its target time between tokens. Add replicas."

      - alert: PipitSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(pipit_time_to_first_token_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests wait more than 2 s for {{ $labels.model }} to begin."

      - alert: PipitSlowTokens
        expr: >-
          histogram_quantile(0.95,
          sum by (model, le) (rate(pipit_inter_token_seconds_bucket[5m]))) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the tokens of {{ $labels.model }} take more than 0.2 s."

      - alert: PipitKvCacheTooSmall
        expr: rate(pipit_preemptions_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps preempting requests. Raise --kv-cache-tokens."
