# Most tests list every alert that fires, so that they also prove that the other alerts do not.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: A failed purge counts once, however many processes report it
    interval: 1m
    input_series:
      - series: tenant_purge_failed_requests{job="tenant-purge", instance="a"}
        values: 0 1x4 0x4
      - series: tenant_purge_failed_requests{job="tenant-purge", instance="b"}
        values: 0 1x4 0x4
    alert_rule_test:
      - alertname: TenantPurgeFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: { job: tenant-purge, severity: warning }
            exp_annotations:
              summary: "Failed purges: 1."
              description: "Read the cause with `tenant-purge status`, fix it, and run `retry`."
      - alertname: TenantPurgeFailed
        eval_time: 7m
        exp_alerts: []

  - name: A request that cannot start alerts, whether it is blocked or has no watcher
    interval: 1m
    input_series:
      - series: tenant_purge_waiting_requests{job="tenant-purge", instance="a"}
        values: 0 2x40
      - series: tenant_purge_oldest_due_seconds{job="tenant-purge", instance="a"}
        values: 0+60x40
    alert_rule_test:
      - alertname: TenantPurgeWaiting
        eval_time: 20m
        exp_alerts: []
      - alertname: TenantPurgeWaiting
        eval_time: 35m
        exp_alerts:
          - exp_labels: { job: tenant-purge, severity: warning }
            exp_annotations:
              summary: "Requests that cannot start: 2."
              description: "`tenant-purge status TENANT` shows each one's blockers, or what else it waits for."
      - alertname: TenantPurgeNotStarting
        eval_time: 35m
        exp_alerts:
          - exp_labels: { job: tenant-purge, severity: warning }
            exp_annotations:
              summary: "A request is due, and no watcher has looked at it."
              description: "Start a process with the role `watcher`."

  - name: The absence of every process alerts, even if other jobs are scraped
    interval: 1m
    input_series:
      - series: up{job="other", instance="a"}
        values: 1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="TenantPurgeAbsent"}', value: 1 }

  - name: A restart does not alert, but a process that stays down does
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1 0 0 1x6 0x30
      - series: up{job="tenant-purge", instance="b"}
        values: 1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - { labels: '{alertname="TenantPurgeProcessDown"}', value: 1 }

  - name: One process that cannot read the database is enough to alert
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x60
      - series: tenant_purge_database_up{job="tenant-purge", instance="a"}
        values: 0x60
      - series: tenant_purge_database_up{job="tenant-purge", instance="b"}
        values: 1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="TenantPurgeDatabaseUnreadable"}', value: 1 }

  - name: A restored tenant and an unreadable ledger entry alert, though only the watcher reports the entry
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x60
      - series: tenant_purge_restored_tenants{job="tenant-purge", instance="a"}
        values: 0x4 1x9
      - series: tenant_purge_unreadable_ledger_entries{job="tenant-purge", instance="a"}
        values: 0x4 1x9
      - series: tenant_purge_unreadable_ledger_entries{job="tenant-purge", instance="b"}
        values: 0x14
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - { labels: '{alertname="TenantPurgeTenantRestored"}', value: 1 }
          - { labels: '{alertname="TenantPurgeLedgerUnreadable"}', value: 1 }

  - name: Pending deliveries alert only if they stay pending
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x60
      - series: tenant_purge_owed_ledger_entries{job="tenant-purge", instance="a"}
        values: 1x60
      - series: tenant_purge_owed_notices{job="tenant-purge", instance="a"}
        values: 1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="TenantPurgeLedgerBehind"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 31m
        exp_samples:
          - { labels: '{alertname="TenantPurgeLedgerBehind"}', value: 1 }
          - { labels: '{alertname="TenantPurgeNoticesOwed"}', value: 1 }

  - name: A stalled queue keeps alerting while its message is sent again
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x60
      - series: tenant_purge_oldest_queued_seconds{job="tenant-purge", instance="a"}
        values: 0 15 15 75 15+60x3 15+60x7 15+60x15
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 16m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="TenantPurgeQueueStalled"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 32m
        exp_samples:
          - { labels: '{alertname="TenantPurgeQueueStalled"}', value: 1 }

  - name: One long wait does not count as a stalled queue
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x60
      - series: tenant_purge_oldest_queued_seconds{job="tenant-purge", instance="a"}
        values: 0 60 120 180 0x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples: []

  - name: A purge of over six hours is slow
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x60
      - series: tenant_purge_oldest_running_seconds{job="tenant-purge", instance="a"}
        values: 21000+60x60
      - series: tenant_purge_paused{job="tenant-purge", instance="a"}
        values: 0x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="TenantPurgeSlow"}', value: 1 }

  - name: A pause is reported as a pause, and not as a slow purge
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x250
      - series: tenant_purge_oldest_running_seconds{job="tenant-purge", instance="a"}
        values: 30000+60x250
      - series: tenant_purge_paused{job="tenant-purge", instance="a"}
        values: 1x250
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4h5m
        exp_samples:
          - { labels: '{alertname="TenantPurgePaused"}', value: 1 }

  - name: A burst of retries does not alert, but a steady stream does
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x120
      - series: tenant_purge_retries_total{job="tenant-purge", instance="a"}
        values: 0 12x58 13+1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 95m
        exp_samples:
          - { labels: '{alertname="TenantPurgeRetrying"}', value: 1 }

  - name: A dead letter alerts for half an hour, and a counter reset does not alert
    interval: 1m
    input_series:
      - series: up{job="tenant-purge", instance="a"}
        values: 1x60
      - series: tenant_purge_dead_letters_total{job="tenant-purge", instance="a"}
        values: 0x4 1x34 0x20
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="TenantPurgeDeadLetters"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: []
