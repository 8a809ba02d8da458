# Alerts on blockhaul's metrics; see docs/metrics.md. 26 hours suits a daily backup.
groups:
  - name: blockhaul
    rules:
      - alert: BlockhaulBackupStale
        expr: time() - (blockhaul_backup_last_success_timestamp_seconds > 0) > 26 * 3600
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} has had no successful backup for over 26 hours"

      - alert: BlockhaulBackupNeverSucceeded
        expr: blockhaul_backup_last_success_timestamp_seconds == 0
        for: 26h
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} has never been backed up"

      - alert: BlockhaulBackupFailed
        expr: >
          blockhaul_backup_last_failure_timestamp_seconds
          > blockhaul_backup_last_success_timestamp_seconds
        labels: {severity: warning}
        annotations:
          summary: "The last backup of {{ $labels.name }} failed"

      - alert: BlockhaulCommandFailed
        expr: >
          blockhaul_command_last_failure_timestamp_seconds{command!~".* --dry-run"}
          > blockhaul_command_last_success_timestamp_seconds
        labels: {severity: warning}
        annotations:
          summary: "The last blockhaul {{ $labels.command }} failed"

      # It began, never ended, and writes no more: a kill, a crash or a power cut.
      - alert: BlockhaulBackupKilled
        expr: >
          blockhaul_backup_last_start_timestamp_seconds
          > blockhaul_backup_last_success_timestamp_seconds
          > blockhaul_backup_last_failure_timestamp_seconds
          and time() - blockhaul_backup_last_alive_timestamp_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "The last backup of {{ $labels.name }} stopped without an outcome"

      - alert: BlockhaulCommandKilled
        expr: >
          blockhaul_command_last_start_timestamp_seconds{command!~".* --dry-run"}
          > blockhaul_command_last_success_timestamp_seconds
          > blockhaul_command_last_failure_timestamp_seconds
          and time() - blockhaul_command_last_alive_timestamp_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "The last blockhaul {{ $labels.command }} stopped without an outcome"

      # No other alert can fire for a name whose file or exporter is gone.
      - alert: BlockhaulMetricsVanished
        expr: >
          max by (name) (
            max_over_time(blockhaul_backup_last_success_timestamp_seconds{textfile!=""}[1d])
          ) unless on (name) blockhaul_backup_last_success_timestamp_seconds
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The metrics of {{ $labels.name }} are gone"

      - alert: BlockhaulStoreFailing
        expr: >
          sum without (verb, outcome) (rate(blockhaul_store_requests_total{outcome="failed"}[10m]))
          / sum without (verb, outcome) (rate(blockhaul_store_requests_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the requests to the store fail"

      - alert: BlockhaulStoreThrottling
        expr: >
          sum without (verb, reason) (rate(blockhaul_store_retries_total{reason="throttled"}[10m]))
          / sum without (verb, outcome) (rate(blockhaul_store_requests_total[10m])) > 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The store throttles over a tenth of the requests"

      - alert: BlockhaulNamesDropped
        expr: increase(blockhaul_names_dropped_total[1d]) > 0
        labels: {severity: warning}
        annotations:
          summary: "There are too many names, and some have no metrics"
