groups:
  - name: steadygaze
    rules:
      # Half as many again as the calibration expects, and four standard deviations more than chance gives.
      - alert: SteadygazeFlagRateHigh
        expr: >-
          sum by (model) (increase(steadygaze_flags_total[15m]))
          > 1.5 * sum by (model) (increase(steadygaze_images_total[15m])) * max by (model) (steadygaze_false_alarm_rate)
          + 4 * sqrt(sum by (model) (increase(steadygaze_images_total[15m])) * max by (model) (steadygaze_false_alarm_rate))
          + 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} flags more images than its calibration allows: an attack, or new traffic to calibrate on."

      - alert: SteadygazeDrift
        expr: >-
          sum by (model) (increase(steadygaze_unsure_total[1h]))
          > 2 * sum by (model) (increase(steadygaze_images_total[1h])) * max by (model) (steadygaze_unsure_rate)
          + 4 * sqrt(sum by (model) (increase(steadygaze_images_total[1h])) * max by (model) (steadygaze_unsure_rate))
          + 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} is unsure of far more images than at its calibration. Look at what callers now send."

      - alert: SteadygazeUploadsNotKept
        expr: sum(increase(steadygaze_flagged_uploads_total{outcome!="kept"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Flagged uploads are not being kept. The disk is full, or more are flagged than the store can take.

      # A search takes hundreds of requests. A caller who sends one photo in a few sizes stays well below this.
      - alert: SteadygazeProbing
        expr: sum by (model, key) (increase(steadygaze_probing_total[15m])) > 100
        labels:
          severity: warning
        annotations:
          summary: "A caller {{ $labels.key }} sends {{ $labels.model }} many near copies: a search, or traffic to calibrate on."

      - alert: SteadygazeMemoryUnshared
        expr: sum(increase(steadygaze_memory_unshared_total[5m])) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The memory's store is out of reach, so each replica remembers only the images that it gets itself.

      - alert: SteadygazeErrors
        expr: >-
          (sum(rate(steadygaze_requests_total{route=~"/v1/.*|/v2/.*/infer", status=~"5.."}[5m])) - sum(rate(steadygaze_shed_total[5m])))
          / sum(rate(steadygaze_requests_total{route=~"/v1/.*|/v2/.*/infer"}[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: More than 1% of requests fail in the service. Its log has the cause.

      - alert: SteadygazeSlow
        expr: >-
          histogram_quantile(0.95, sum by (le) (rate(steadygaze_request_seconds_bucket{route="/v1/classify"}[5m]))) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: One classification in twenty takes over a second. See which stage is slow.

      - alert: SteadygazeShedding
        expr: >-
          sum(rate(steadygaze_shed_total[5m])) / sum(rate(steadygaze_requests_total{route=~"/v1/.*|/v2/.*/infer"}[5m])) > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: More than 1% of requests are refused for lack of room. Add processors or replicas.

      # A target counts as ours if it has had our metrics, because the job's name depends on how it was discovered.
      - alert: SteadygazeDown
        expr: >-
          (up == 0 and on (job, instance) last_over_time(steadygaze_engines_failed[1d]))
          or up{job="steadygaze"} == 0 or steadygaze_engines_failed > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer, or one of its engines has failed."

      - alert: SteadygazeReloadFailed
        expr: sum by (model) (increase(steadygaze_reloads_total{outcome="failed"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} could not be loaded again. The log says why."
