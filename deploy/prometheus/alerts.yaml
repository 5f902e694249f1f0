# Each `moorage web` reports the whole cluster, so nothing here adds up across instances.
groups:
  - name: moorage
    rules:
      - alert: MoorageMetricsMissing
        expr: up{job="moorage"} == 0 or absent(up{job="moorage"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No metrics come, so no other alert can. Check `moorage web` and the token.

      - alert: MoorageCoordinatorDown
        expr: moorage_coordinator_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No coordinator answers, so nothing new starts. Check its output, disk and store.

      - alert: MoorageBucketDown
        expr: moorage_bucket_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The bucket does not answer, so jobs with large payloads wait. See `moorage status`.

      - alert: MoorageCoordinatorRestarting
        # A rolling update of a pair takes up to two.
        expr: changes(moorage_epoch[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The coordinator keeps restarting or failing over. Check its output and store.

      - alert: MoorageNoWorkers
        expr: |
          moorage_workers{state="present"} == 0
          and ignoring (state) moorage_jobs{state="queued"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait, and no worker takes work. See `moorage workers`.

      - alert: MoorageWorkersLost
        # A lost worker is soon forgotten, so this counts those that remain.
        expr: |
          sum without (state) (moorage_workers{state!="away"})
          < 0.75 * max_over_time(sum without (state) (moorage_workers{state!="away"})[1h:1m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the last hour's workers are gone. See `moorage events`.

      - alert: MoorageWorkerQuarantined
        expr: moorage_workers{state="quarantined"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker is quarantined. `moorage workers` says why.

      - alert: MoorageQueueStalled
        # Behind long jobs a queue rightly stands still, so only an idle pool counts.
        expr: |
          moorage_jobs{state="queued"} > 0
          and ignoring (state) moorage_jobs{state="running"} == 0
          and ignoring (state) moorage_workers{state="present"} > 0
          and ignoring (state) sum without (state) (increase(moorage_jobs_finished_total[5m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs wait while all workers idle. `moorage explain` says why.

      - alert: MoorageJobsFailing
        expr: |
          increase(moorage_jobs_finished_total{state="failed"}[15m]) > 10
          and ignoring (state) increase(moorage_jobs_finished_total{state="failed"}[15m])
          > ignoring (state) increase(moorage_jobs_finished_total{state="succeeded"}[15m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More jobs fail than succeed. See `moorage jobs --state failed`.

      - alert: MoorageModelNotLoaded
        expr: moorage_model_loaded == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is to stay loaded for {{ $labels.tenant }}, and is not."

      - alert: MoorageApiErrors
        expr: |
          sum without (status, tenant) (rate(moorage_api_requests_total{status=~"5.."}[5m]))
          > 0.05 * sum without (status, tenant) (rate(moorage_api_requests_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} fail on the server's side.

      - alert: MoorageApiSlow
        expr: |
          histogram_quantile(0.95, rate(moorage_api_time_to_first_token_seconds_bucket[10m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} wait more than 10 s for a token.
