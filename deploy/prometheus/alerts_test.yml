# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 5m
tests:
  - name: a name goes stale, and recovers
    interval: 5m
    input_series:
      - series: 'blockhaul_backup_last_success_timestamp_seconds{name="db"}'
        values: 60x330 99000x10
    alert_rule_test:
      - {eval_time: 26h, alertname: BlockhaulBackupStale, exp_alerts: []}
      - eval_time: 27h
        alertname: BlockhaulBackupStale
        exp_alerts:
          - exp_labels: {name: db, severity: critical}
            exp_annotations: {summary: "db has had no successful backup for over 26 hours"}
      - {eval_time: 28h, alertname: BlockhaulBackupStale, exp_alerts: []}
      - {eval_time: 27h, alertname: BlockhaulBackupNeverSucceeded, exp_alerts: []}

  - name: a first backup is given a day
    interval: 5m
    input_series:
      - series: 'blockhaul_backup_last_success_timestamp_seconds{name="db"}'
        values: 0x340
    alert_rule_test:
      - {eval_time: 25h, alertname: BlockhaulBackupNeverSucceeded, exp_alerts: []}
      - eval_time: 27h
        alertname: BlockhaulBackupNeverSucceeded
        exp_alerts:
          - exp_labels: {name: db, severity: critical}
            exp_annotations: {summary: "db has never been backed up"}
      - {eval_time: 27h, alertname: BlockhaulBackupStale, exp_alerts: []}

  - name: a failure shows until the next success
    interval: 1m
    input_series:
      - series: 'blockhaul_backup_last_start_timestamp_seconds{name="db"}'
        values: 10x9 590x30
      - series: 'blockhaul_backup_last_alive_timestamp_seconds{name="db"}'
        values: 20x9 600x30
      - series: 'blockhaul_backup_last_failure_timestamp_seconds{name="db"}'
        values: 20x40
      - series: 'blockhaul_backup_last_success_timestamp_seconds{name="db"}'
        values: 0x9 600x30
    alert_rule_test:
      - eval_time: 5m
        alertname: BlockhaulBackupFailed
        exp_alerts:
          - exp_labels: {name: db, severity: warning}
            exp_annotations: {summary: "The last backup of db failed"}
      - {eval_time: 15m, alertname: BlockhaulBackupFailed, exp_alerts: []}
      - {eval_time: 30m, alertname: BlockhaulBackupKilled, exp_alerts: []}

  - name: a long backup is not a killed one until it falls silent
    interval: 1m
    input_series:
      - series: 'blockhaul_backup_last_start_timestamp_seconds{name="db"}'
        values: 10x60
      - series: 'blockhaul_backup_last_alive_timestamp_seconds{name="db"}'
        values: 10+60x30 1810x30
      - series: 'blockhaul_backup_last_failure_timestamp_seconds{name="db"}'
        values: 0x60
      - series: 'blockhaul_backup_last_success_timestamp_seconds{name="db"}'
        values: 5x60
    alert_rule_test:
      - {eval_time: 30m, alertname: BlockhaulBackupKilled, exp_alerts: []}
      - eval_time: 45m
        alertname: BlockhaulBackupKilled
        exp_alerts:
          - exp_labels: {name: db, severity: warning}
            exp_annotations: {summary: "The last backup of db stopped without an outcome"}
      - {eval_time: 45m, alertname: BlockhaulBackupFailed, exp_alerts: []}

  - name: a command fails, and its next run is killed
    interval: 1m
    input_series:
      - series: 'blockhaul_command_last_start_timestamp_seconds{command="prune"}'
        values: 10x19 1200x30
      - series: 'blockhaul_command_last_alive_timestamp_seconds{command="prune"}'
        values: 20x19 1200x30
      - series: 'blockhaul_command_last_failure_timestamp_seconds{command="prune"}'
        values: 20x50
      - series: 'blockhaul_command_last_success_timestamp_seconds{command="prune"}'
        values: 0x50
      - series: 'blockhaul_command_last_failure_timestamp_seconds{command="prune --dry-run"}'
        values: 20x50
      - series: 'blockhaul_command_last_success_timestamp_seconds{command="prune --dry-run"}'
        values: 0x50
    alert_rule_test:
      - eval_time: 5m
        alertname: BlockhaulCommandFailed
        exp_alerts:
          - exp_labels: {command: prune, severity: warning}
            exp_annotations: {summary: "The last blockhaul prune failed"}
      - {eval_time: 15m, alertname: BlockhaulCommandKilled, exp_alerts: []}
      - eval_time: 40m
        alertname: BlockhaulCommandKilled
        exp_alerts:
          - exp_labels: {command: prune, severity: warning}
            exp_annotations: {summary: "The last blockhaul prune stopped without an outcome"}

  - name: a file vanishes, which a served job may
    interval: 5m
    input_series:
      - series: 'blockhaul_backup_last_success_timestamp_seconds{name="db", textfile="blockhaul"}'
        values: 60x12
      - series: 'blockhaul_backup_last_success_timestamp_seconds{name="served"}'
        values: 60x12
    alert_rule_test:
      - {eval_time: 90m, alertname: BlockhaulMetricsVanished, exp_alerts: []}
      - eval_time: 3h
        alertname: BlockhaulMetricsVanished
        exp_alerts:
          - exp_labels: {name: db, severity: warning}
            exp_annotations: {summary: "The metrics of db are gone"}

  - name: a store fails and throttles
    interval: 1m
    input_series:
      - series: 'blockhaul_store_requests_total{verb="put", outcome="ok"}'
        values: 0+100x120
      - series: 'blockhaul_store_requests_total{verb="put", outcome="failed"}'
        values: 0+1x60 100+40x60
      - series: 'blockhaul_store_retries_total{verb="put", reason="throttled"}'
        values: 0+1x60 100+40x60
    alert_rule_test:
      - {eval_time: 1h, alertname: BlockhaulStoreFailing, exp_alerts: []}
      - {eval_time: 1h, alertname: BlockhaulStoreThrottling, exp_alerts: []}
      - eval_time: 2h
        alertname: BlockhaulStoreFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Over a tenth of the requests to the store fail"}
      - eval_time: 2h
        alertname: BlockhaulStoreThrottling
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "The store throttles over a tenth of the requests"}

  - name: names are dropped
    interval: 1m
    input_series:
      - series: 'blockhaul_names_dropped_total'
        values: 0x10 3x10
    alert_rule_test:
      - {eval_time: 5m, alertname: BlockhaulNamesDropped, exp_alerts: []}
      - eval_time: 15m
        alertname: BlockhaulNamesDropped
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "There are too many names, and some have no metrics"}
