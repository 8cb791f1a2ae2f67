# For `promtool test rules`. Each alert has a series that sets it off and one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="pipit", instance="gone"}', values: 1 0x5}
      - {series: 'up{job="pipit", instance="blinked"}', values: 1 1 1 0 1}
      - {series: 'up{job="other", instance="theirs"}', values: 0x5}
    alert_rule_test:
      - alertname: PipitDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: pipit, instance: gone}
            exp_annotations: {summary: gone does not answer scrapes.}

  - interval: 1m
    input_series:
      - {series: 'up{job="pipit", instance="last"}', values: 1 1 stale}
      - {series: 'up{job="other", instance="theirs"}', values: 1x5}
    alert_rule_test:
      - {alertname: PipitDown, eval_time: 2m, exp_alerts: []}
      - alertname: PipitDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: pipit}
            exp_annotations: {summary: No instance of Pipit is left to scrape.}

  - interval: 1m
    input_series:
      - {series: 'pipit_engine_restarts_total{instance="a"}', values: 0 0 1x20}
      - {series: 'pipit_engine_restarts_total{instance="b"}', values: 3x20}
    alert_rule_test:
      - alertname: PipitEngineRestarted
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The worker of a was restarted. Its log has the cause.}
      - {alertname: PipitEngineRestarted, eval_time: 15m, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'pipit_requests_total{model="broken", outcome="ok"}', values: 0+90x20}
      - {series: 'pipit_requests_total{model="broken", outcome="internal"}', values: 0+5x20}
      - {series: 'pipit_requests_total{model="broken", outcome="unavailable"}', values: 0+5x20}
      - {series: 'pipit_requests_total{model="full", outcome="ok"}', values: 0+75x20}
      - {series: 'pipit_requests_total{model="full", outcome="overloaded"}', values: 0+25x20}
      - {series: 'pipit_requests_total{model="well", outcome="ok"}', values: 0+500x20}
      - {series: 'pipit_requests_total{model="well", outcome="invalid_request"}', values: 0+500x20}
      - {series: 'pipit_requests_total{model="well", outcome="internal"}', values: 0+1x20}
      - {series: 'pipit_requests_total{model="well", outcome="overloaded"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: PipitFailingRequests, eval_time: 4m, exp_alerts: []}
      - alertname: PipitFailingRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: broken}
            exp_annotations: {summary: 10% of requests fail or run out of time.}
      - alertname: PipitRefusingRequests
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: full}
            exp_annotations: {summary: 25% of requests find the queue full.}

  - interval: 1m
    input_series:
      - {series: 'pipit_requests_waiting{model="behind"}', values: 3x20}
      - {series: 'pipit_requests_waiting{model="bursty"}', values: 90 90 90 0 90 90 90 0 90 90 90}
      - {series: 'pipit_preemptions_total{model="cramped"}', values: 0+30x20}
      - {series: 'pipit_preemptions_total{model="roomy"}', values: 0+1x20}
    alert_rule_test:
      - alertname: PipitQueueStanding
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, model: behind}
            exp_annotations: {summary: The queue of behind never empties. Add replicas.}
      - alertname: PipitKvCacheTooSmall
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: cramped}
            exp_annotations: {summary: cramped keeps preempting requests. Raise --kv-cache-tokens.}

  - interval: 1m
    input_series:
      - {series: 'pipit_inter_token_load_ratio{instance="crowded"}', values: 2x20}
      - {series: 'pipit_requests_waiting{instance="crowded", model="gpt2"}', values: 0x20}
      - {series: 'pipit_inter_token_load_ratio{instance="busy"}', values: 0.8x20}
      - {series: 'pipit_inter_token_load_ratio{instance="bursty"}', values: 0 0 0 3 0 0 0 0 0 0 3}
    alert_rule_test:
      - {alertname: PipitQueueStanding, eval_time: 10m, exp_alerts: []}
      - alertname: PipitSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: crowded}
            exp_annotations:
              summary: crowded has too many streams for its target time between tokens. Add replicas.

  - interval: 1m
    input_series:
      - {series: 'pipit_time_to_first_token_seconds_bucket{model="late", le="2.0"}', values: 0+90x20}
      - {series: 'pipit_time_to_first_token_seconds_bucket{model="late", le="5.0"}', values: 0+100x20}
      - {series: 'pipit_time_to_first_token_seconds_bucket{model="late", le="+Inf"}', values: 0+100x20}
      - {series: 'pipit_time_to_first_token_seconds_bucket{model="slow", le="2.0"}', values: 0+99x20}
      - {series: 'pipit_time_to_first_token_seconds_bucket{model="slow", le="5.0"}', values: 0+100x20}
      - {series: 'pipit_time_to_first_token_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'pipit_inter_token_seconds_bucket{model="late", le="0.2"}', values: 0+99x20}
      - {series: 'pipit_inter_token_seconds_bucket{model="late", le="0.5"}', values: 0+100x20}
      - {series: 'pipit_inter_token_seconds_bucket{model="late", le="+Inf"}', values: 0+100x20}
      - {series: 'pipit_inter_token_seconds_bucket{model="slow", le="0.2"}', values: 0+90x20}
      - {series: 'pipit_inter_token_seconds_bucket{model="slow", le="0.5"}', values: 0+100x20}
      - {series: 'pipit_inter_token_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: PipitSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: late}
            exp_annotations: {summary: Over 5% of requests wait more than 2 s for late to begin.}
      - alertname: PipitSlowTokens
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: Over 5% of the tokens of slow take more than 0.2 s.}
