# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a target that is down, and then none at all
    interval: 1m
    input_series:
      - series: up{job="moorage"}
        values: 1x9 0x9 stale
    alert_rule_test:
      - {eval_time: 9m, alertname: MoorageMetricsMissing, exp_alerts: []}
      - eval_time: 16m
        alertname: MoorageMetricsMissing
        exp_alerts:
          - exp_labels: {severity: critical, job: moorage}
            exp_annotations:
              summary: No metrics come, so no other alert can. Check `moorage web` and the token.
      - eval_time: 40m
        alertname: MoorageMetricsMissing
        exp_alerts:
          - exp_labels: {severity: critical, job: moorage}
            exp_annotations:
              summary: No metrics come, so no other alert can. Check `moorage web` and the token.

  - name: a failover is no outage
    interval: 1m
    input_series:
      - series: moorage_coordinator_up
        values: 1 0 1 1 0x5
    alert_rule_test:
      - {eval_time: 1m, alertname: MoorageCoordinatorDown, exp_alerts: []}
      - {eval_time: 3m, alertname: MoorageCoordinatorDown, exp_alerts: []}
      - eval_time: 7m
        alertname: MoorageCoordinatorDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No coordinator answers, so nothing new starts. Check its output, disk and store.

  - name: a bucket that stays down
    interval: 1m
    input_series:
      - series: moorage_bucket_up
        values: 1 0 1 1 0x5
    alert_rule_test:
      - {eval_time: 3m, alertname: MoorageBucketDown, exp_alerts: []}
      - eval_time: 7m
        alertname: MoorageBucketDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The bucket does not answer, so jobs with large payloads wait. See `moorage status`.

  - name: an update is no crash loop
    interval: 1m
    input_series:
      - series: moorage_epoch
        values: 1 2 3x40 4+1x5
    alert_rule_test:
      - {eval_time: 10m, alertname: MoorageCoordinatorRestarting, exp_alerts: []}
      - eval_time: 48m
        alertname: MoorageCoordinatorRestarting
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The coordinator keeps restarting or failing over. Check its output and store.

  - name: an empty pool matters once jobs wait
    interval: 1m
    input_series:
      - series: moorage_workers{state="present"}
        values: 0x40
      - series: moorage_jobs{state="queued"}
        values: 0x19 3x20
    alert_rule_test:
      - {eval_time: 19m, alertname: MoorageNoWorkers, exp_alerts: []}
      - eval_time: 31m
        alertname: MoorageNoWorkers
        exp_alerts:
          - exp_labels: {severity: critical, state: present}
            exp_annotations:
              summary: Jobs wait, and no worker takes work. See `moorage workers`.

  - name: drained workers are not lost, and forgotten ones are
    interval: 1m
    input_series:
      - series: moorage_workers{state="present"}
        values: 8x4 4x35
      - series: moorage_workers{state="drained"}
        values: 0x4 4x14 0x20
      - series: moorage_workers{state="away"}
        values: 0x19 4 0x19
    alert_rule_test:
      - {eval_time: 19m, alertname: MoorageWorkersLost, exp_alerts: []}
      - eval_time: 31m
        alertname: MoorageWorkersLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over a quarter of the last hour's workers are gone. See `moorage events`.

  - name: a quarantine
    interval: 1m
    input_series:
      - series: moorage_workers{state="quarantined"}
        values: 0x9 1x9
    alert_rule_test:
      - {eval_time: 9m, alertname: MoorageWorkerQuarantined, exp_alerts: []}
      - eval_time: 16m
        alertname: MoorageWorkerQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, state: quarantined}
            exp_annotations:
              summary: A worker is quarantined. `moorage workers` says why.

  - name: a queue behind a long job, then behind short ones, then behind none
    interval: 1m
    input_series:
      - series: moorage_jobs{state="queued"}
        values: 5x90
      - series: moorage_jobs{state="running"}
        values: 1x29 0x60
      - series: moorage_workers{state="present"}
        values: 2x90
      - series: moorage_jobs_finished_total{state="succeeded"}
        values: 0x29 1+1x29 30x30
    alert_rule_test:
      - {eval_time: 29m, alertname: MoorageQueueStalled, exp_alerts: []}
      - {eval_time: 59m, alertname: MoorageQueueStalled, exp_alerts: []}
      - eval_time: 85m
        alertname: MoorageQueueStalled
        exp_alerts:
          - exp_labels: {severity: warning, state: queued}
            exp_annotations:
              summary: Jobs wait while all workers idle. `moorage explain` says why.

  - name: many failures among more successes, then alone
    interval: 1m
    input_series:
      - series: moorage_jobs_finished_total{state="failed"}
        values: 0+2x70
      - series: moorage_jobs_finished_total{state="succeeded"}
        values: 0+10x30 300x39
    alert_rule_test:
      - {eval_time: 30m, alertname: MoorageJobsFailing, exp_alerts: []}
      - eval_time: 60m
        alertname: MoorageJobsFailing
        exp_alerts:
          - exp_labels: {severity: warning, state: failed}
            exp_annotations:
              summary: More jobs fail than succeed. See `moorage jobs --state failed`.

  - name: loading takes a while
    interval: 1m
    input_series:
      - series: moorage_model_loaded{model="smol",tenant="lab"}
        values: 0x5 1x9 0x20
    alert_rule_test:
      - {eval_time: 5m, alertname: MoorageModelNotLoaded, exp_alerts: []}
      - eval_time: 32m
        alertname: MoorageModelNotLoaded
        exp_alerts:
          - exp_labels: {severity: warning, model: smol, tenant: lab}
            exp_annotations:
              summary: smol is to stay loaded for lab, and is not.

  - name: clients' mistakes are not errors
    interval: 1m
    input_series:
      - series: moorage_api_requests_total{model="a",tenant="lab",status="200"}
        values: 0+50x20
      - series: moorage_api_requests_total{model="a",tenant="lab",status="400"}
        values: 0+50x20
      - series: moorage_api_requests_total{model="a",tenant="lab",status="500"}
        values: 0+1x20
      - series: moorage_api_requests_total{model="b",tenant="lab",status="200"}
        values: 0+50x20
      - series: moorage_api_requests_total{model="b",tenant="lab",status="503"}
        values: 0+10x20
    alert_rule_test:
      - eval_time: 20m
        alertname: MoorageApiErrors
        exp_alerts:
          - exp_labels: {severity: critical, model: b}
            exp_annotations:
              summary: Over 5% of requests for b fail on the server's side.

  - name: one slow model of two
    interval: 1m
    input_series:
      - series: moorage_api_time_to_first_token_seconds_bucket{model="a",le="10.0"}
        values: 0+99x30
      - series: moorage_api_time_to_first_token_seconds_bucket{model="a",le="30.0"}
        values: 0+100x30
      - series: moorage_api_time_to_first_token_seconds_bucket{model="a",le="+Inf"}
        values: 0+100x30
      - series: moorage_api_time_to_first_token_seconds_bucket{model="b",le="10.0"}
        values: 0+50x30
      - series: moorage_api_time_to_first_token_seconds_bucket{model="b",le="30.0"}
        values: 0+100x30
      - series: moorage_api_time_to_first_token_seconds_bucket{model="b",le="+Inf"}
        values: 0+100x30
    alert_rule_test:
      - eval_time: 30m
        alertname: MoorageApiSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: b}
            exp_annotations:
              summary: Over 5% of requests for b wait more than 10 s for a token.
