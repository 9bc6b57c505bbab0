groups:
  - name: neurofed
    rules:
      - alert: NeuroFedCoordinatorDown
        expr: absent(neurofed_runs_queued)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The coordinator cannot be scraped.
          description: No run advances while it is down. Restart it, and the run resumes.

      - alert: NeuroFedSiteOffline
        expr: max by (site) (neurofed_site_state{state="offline"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Site {{ $labels.site }} is offline.
          description: Runs that include it wait. Ask the site to read its node's log.

      # Three times the last round, and at least 15 minutes. The first round also decodes the scans, and gets two hours.
      - alert: NeuroFedRoundStalled
        expr: |
          time() - max by (run) (neurofed_run_advanced_timestamp_seconds)
          > (
            clamp_min(3 * max by (run) (neurofed_run_round_duration_seconds), 900)
            or 7200 * max by (run) (neurofed_run_active)
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} has stopped advancing.
          description: "`neurofed watch` and the Training dashboard show which site it waits for."

      - alert: NeuroFedUpdateRefused
        expr: sum by (site) (increase(neurofed_site_refused_updates_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: An update from site {{ $labels.site }} was refused.
          description: The model was not touched. The coordinator's log names the fault.

      - alert: NeuroFedLossDiverging
        expr: |
          max by (run) (neurofed_run_validation_mae) > 2 * max by (run) (neurofed_run_best_validation_mae)
          and max by (run) (neurofed_run_active) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The validation error of run {{ $labels.run }} is over twice its best.
          description: The best model is kept. Consider a new run with a lower learning rate.

      - alert: NeuroFedCertificateExpiring
        expr: min by (holder, role) (neurofed_certificate_expiry_timestamp_seconds) - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.holder }} ends within 30 days.
          description: A member renews whenever it connects. Once it has expired, it needs `neurofed invite --renew`.
