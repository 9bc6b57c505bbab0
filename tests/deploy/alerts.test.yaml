rule_files: [../../k8s/neurofed/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'neurofed_runs_queued', values: 0x10 stale}
    alert_rule_test:
      - {alertname: NeuroFedCoordinatorDown, eval_time: 14m}
      - alertname: NeuroFedCoordinatorDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The coordinator cannot be scraped."
              description: "No run advances while it is down. Restart it, and the run resumes."

  - interval: 1m
    input_series:
      - {series: 'neurofed_site_state{site="a",state="offline"}', values: 0x5 1x20}
      - {series: 'neurofed_site_state{site="b",state="invited"}', values: 1x25}
    alert_rule_test:
      - {alertname: NeuroFedSiteOffline, eval_time: 15m}
      - alertname: NeuroFedSiteOffline
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, site: a}
            exp_annotations:
              summary: "Site a is offline."
              description: "Runs that include it wait. Ask the site to read its node's log."

  # Rounds of ten minutes.
  - interval: 1m
    input_series:
      - {series: 'neurofed_run_advanced_timestamp_seconds{run="r"}', values: 0x40}
      - {series: 'neurofed_run_round_duration_seconds{run="r"}', values: 600x40}
      - {series: 'neurofed_run_active{run="r"}', values: 1x40}
    alert_rule_test:
      - {alertname: NeuroFedRoundStalled, eval_time: 29m}
      - alertname: NeuroFedRoundStalled
        eval_time: 33m
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations:
              summary: "Run r has stopped advancing."
              description: "`neurofed watch` and the Training dashboard show which site it waits for."

  # The first round.
  - interval: 1m
    input_series:
      - {series: 'neurofed_run_advanced_timestamp_seconds{run="r"}', values: 0x130}
      - {series: 'neurofed_run_active{run="r"}', values: 1x130}
    alert_rule_test:
      - {alertname: NeuroFedRoundStalled, eval_time: 119m}
      - alertname: NeuroFedRoundStalled
        eval_time: 123m
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations:
              summary: "Run r has stopped advancing."
              description: "`neurofed watch` and the Training dashboard show which site it waits for."

  - interval: 1m
    input_series:
      - {series: 'neurofed_site_refused_updates_total{site="a"}', values: 0x5 1x50}
    alert_rule_test:
      - {alertname: NeuroFedUpdateRefused, eval_time: 5m}
      - {alertname: NeuroFedUpdateRefused, eval_time: 40m}
      - alertname: NeuroFedUpdateRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, site: a}
            exp_annotations:
              summary: "An update from site a was refused."
              description: "The model was not touched. The coordinator's log names the fault."

  # Quiet again once the run has ended.
  - interval: 1m
    input_series:
      - {series: 'neurofed_run_validation_mae{run="r"}', values: 9x10 11x40}
      - {series: 'neurofed_run_best_validation_mae{run="r"}', values: 5x50}
      - {series: 'neurofed_run_active{run="r"}', values: 1x30 0x20}
    alert_rule_test:
      - {alertname: NeuroFedLossDiverging, eval_time: 25m}
      - {alertname: NeuroFedLossDiverging, eval_time: 40m}
      - alertname: NeuroFedLossDiverging
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, run: r}
            exp_annotations:
              summary: "The validation error of run r is over twice its best."
              description: "The best model is kept. Consider a new run with a lower learning rate."

  # Thirty days and ten minutes.
  - interval: 1m
    input_series:
      - {series: 'neurofed_certificate_expiry_timestamp_seconds{holder="a",role="site"}', values: 2592600x20}
    alert_rule_test:
      - {alertname: NeuroFedCertificateExpiring, eval_time: 9m}
      - alertname: NeuroFedCertificateExpiring
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, holder: a, role: site}
            exp_annotations:
              summary: "The certificate of a ends within 30 days."
              description: "A member renews whenever it connects. Once it has expired, it needs `neurofed invite --renew`."
