# For `promtool test rules`. Each case lists every alert that fires after twenty minutes of its traffic.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: healthy traffic, with 6% flagged at a calibrated 5%, and callers' own mistakes
    interval: 1m
    input_series:
      - &rate {series: 'steadygaze_false_alarm_rate{model="m"}', values: 0.05x20}
      - &images {series: 'steadygaze_images_total{model="m"}', values: 0+1000x20}
      - &answered {series: 'steadygaze_requests_total{route="/v1/classify", status="200"}', values: 0+1000x20}
      - &no_shedding {series: steadygaze_shed_total, values: 0x20}
      - {series: 'steadygaze_flags_total{model="m", kind="attention_shift"}', values: 0+60x20}
      - {series: 'steadygaze_requests_total{route="/v1/classify", status="415"}', values: 0+500x20}
      - {series: 'steadygaze_request_seconds_bucket{route="/v1/classify", le="0.5"}', values: 0+990x20}
      - {series: 'steadygaze_request_seconds_bucket{route="/v1/classify", le="+Inf"}', values: 0+1000x20}
      - {series: 'up{job="steadygaze"}', values: 1x20}
      - {series: 'steadygaze_probing_total{model="m", key="k", finding="frozen"}', values: 0+2x20}
      - {series: steadygaze_memory_unshared_total, values: 7x20}
      - {series: 'steadygaze_reloads_total{model="m", outcome="failed"}', values: 0x20}
    promql_expr_test:
      - &silence
        expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: a few flags among a few images are chance
    interval: 1m
    input_series:
      - *rate
      - {series: 'steadygaze_images_total{model="m"}', values: 0+1x20}
      - {series: 'steadygaze_flags_total{model="m", kind="attention_shift"}', values: 0x9 3x10}
    promql_expr_test: [*silence]

  - name: an attack
    interval: 1m
    input_series:
      - *rate
      - *images
      - {series: 'steadygaze_flags_total{model="m", kind="attention_shift"}', values: 0+60x20}
      - {series: 'steadygaze_flags_total{model="m", kind="attention_attenuation"}', values: 0+60x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="SteadygazeFlagRateHigh"}', value: 1}]}

  - name: errors
    interval: 1m
    input_series:
      - *answered
      - *no_shedding
      - {series: 'steadygaze_requests_total{route="/v1/classify", status="500"}', values: 0+30x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="SteadygazeErrors"}', value: 1}]}

  - name: shedding is not counted as errors
    interval: 1m
    input_series:
      - *answered
      - {series: steadygaze_shed_total, values: 0+300x20}
      - {series: 'steadygaze_requests_total{route="/v1/classify", status="503"}', values: 0+300x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="SteadygazeShedding"}', value: 1}]}

  - name: slow answers
    interval: 1m
    input_series:
      - {series: 'steadygaze_request_seconds_bucket{route="/v1/classify", le="1"}', values: 0+800x20}
      - {series: 'steadygaze_request_seconds_bucket{route="/v1/classify", le="2.5"}', values: 0+1000x20}
      - {series: 'steadygaze_request_seconds_bucket{route="/v1/classify", le="+Inf"}', values: 0+1000x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="SteadygazeSlow"}', value: 1}]}

  - name: one replica gone, and one with a failed engine
    interval: 1m
    input_series:
      - {series: 'up{job="steadygaze", instance="a"}', values: 1x10 0x10}
      - {series: 'steadygaze_engines_failed{job="steadygaze", instance="b"}', values: 0x10 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="SteadygazeDown"}', value: 2}]}

  - name: a pod found by its annotations is gone, and so is someone else's
    interval: 1m
    input_series:
      - {series: 'up{job="kubernetes-pods", instance="ours"}', values: 1x10 0x10}
      - {series: 'steadygaze_engines_failed{job="kubernetes-pods", instance="ours"}', values: 0x10 stale}
      - {series: 'up{job="kubernetes-pods", instance="theirs"}', values: 1x10 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="SteadygazeDown"}', value: 1}]}

  - name: with a thousand classes, most labels are counted once and so never seem to increase
    interval: 1m
    input_series:
      - *rate
      - {series: 'steadygaze_images_total{model="m"}', values: 0+40x20}
      - {series: 'steadygaze_predictions_total{model="m", label="seen once"}', values: _x9 1x10}
      - {series: 'steadygaze_flags_total{model="m", kind="attention_shift"}', values: 0+2x20}
    promql_expr_test: [*silence]

  - name: a bad replacement
    interval: 1m
    input_series:
      - {series: 'steadygaze_reloads_total{model="m", outcome="failed"}', values: 0x15 1x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="SteadygazeReloadFailed"}', value: 1}]}

  - name: a search, while the memory's store is down
    interval: 1m
    input_series:
      - {series: 'steadygaze_probing_total{model="m", key="k", finding="frozen"}', values: 0x15 500x4}
      - {series: steadygaze_memory_unshared_total, values: 0+10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SteadygazeProbing"}', value: 1}
          - {labels: '{alertname="SteadygazeMemoryUnshared"}', value: 1}

  - name: one model's traffic drifts, and the review store's disk is full
    interval: 1m
    input_series:
      - {series: 'steadygaze_images_total{model="m"}', values: 0+100x20}
      - {series: 'steadygaze_unsure_total{model="m"}', values: 0+20x20}
      - {series: 'steadygaze_unsure_rate{model="m"}', values: 0.05x20}
      - {series: 'steadygaze_images_total{model="steady"}', values: 0+100x20}
      - {series: 'steadygaze_unsure_total{model="steady"}', values: 0+7x20}
      - {series: 'steadygaze_unsure_rate{model="steady"}', values: 0.05x20}
      - {series: 'steadygaze_flagged_uploads_total{outcome="failed"}', values: 0x15 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SteadygazeDrift"}', value: 1}
          - {labels: '{alertname="SteadygazeUploadsNotKept"}', value: 1}
