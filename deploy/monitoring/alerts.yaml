# docs/runbook.md says in more detail what to do about each alert.
groups:
  - name: tenant-purge
    rules:
      - alert: TenantPurgeAbsent
        expr: absent(up{job=~"tenant-purge.*"})
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus knows of no tenant-purge process."
          description: "Start the workers, or give their scrape job a name that begins with tenant-purge."

      - alert: TenantPurgeProcessDown
        expr: up{job=~"tenant-purge.*"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          description: "Read its log."

      - alert: TenantPurgeDatabaseUnreadable
        expr: tenant_purge_database_up == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read the control schema."
          description: "Make the control database reachable again. Until then this process reports its last known gauges."

      # Every process reports the same gauge values, so the alerts below take their maximum, never their sum.
      - alert: TenantPurgeFailed
        expr: max by (job) (tenant_purge_failed_requests) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Failed purges: {{ $value }}."
          description: "Read the cause with `tenant-purge status`, fix it, and run `retry`."

      # A request that cannot start may miss the legal deadline for erasure. One that waits for a hold or a pause is not
      # counted.
      - alert: TenantPurgeWaiting
        expr: max by (job) (tenant_purge_waiting_requests) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Requests that cannot start: {{ $value }}."
          description: "`tenant-purge status TENANT` shows each one's blockers, or what else it waits for."

      - alert: TenantPurgeNotStarting
        expr: max by (job) (tenant_purge_oldest_due_seconds) > 900
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A request is due, and no watcher has looked at it."
          description: "Start a process with the role `watcher`."

      - alert: TenantPurgeTenantRestored
        expr: max by (job) (tenant_purge_restored_tenants) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Deleted tenants that are back: {{ $value }}."
          description: "Run `tenant-purge reapply`, read the outcomes, and run it again with --apply."

      - alert: TenantPurgeLedgerUnreadable
        expr: max by (job) (tenant_purge_unreadable_ledger_entries) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Ledger entries that cannot be read: {{ $value }}."
          description: "Put back an earlier version of each file, or upgrade if a newer release wrote it."

      - alert: TenantPurgeLedgerBehind
        expr: max by (job) (tenant_purge_owed_ledger_entries) > 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "Ledger entries that are not written yet, and that a restore would lose: {{ $value }}."
          description: "Make the ledger reachable again, and have a watcher or verifier running."

      - alert: TenantPurgeNoticesOwed
        expr: max by (job) (tenant_purge_owed_notices) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Notices and flushes that are not delivered: {{ $value }}."
          description: "Make the receiver reachable again. `tenant-purge status` shows the pending deliveries."

      # This gauge restarts from 0 whenever a message is sent again, so the alert uses its peak over 10 minutes. That
      # window is shorter than `for`, so that a single peak does not fire the alert.
      - alert: TenantPurgeQueueStalled
        expr: max by (job) (max_over_time(tenant_purge_oldest_queued_seconds[10m])) > 60
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Messages keep waiting over a minute for a worker."
          description: "Start a worker with the role that `tenant-purge status` names, and look at RabbitMQ's alarms."

      - alert: TenantPurgeSlow
        expr: max by (job) (tenant_purge_oldest_running_seconds) > 6 * 3600 unless max by (job) (tenant_purge_paused) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A purge has run for over six hours."
          description: "`tenant-purge status` says what it waits for, which may be a hold."

      - alert: TenantPurgePaused
        expr: max by (job) (tenant_purge_paused) == 1
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: "All removal has been paused for four hours."
          description: "Ask the person whom `tenant-purge status` names, and then `resume`."

      - alert: TenantPurgeRetrying
        expr: sum by (job) (increase(tenant_purge_retries_total[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Steps have met transient errors for half an hour."
          description: "The workers' logs name the participant that fails."

      - alert: TenantPurgeDeadLetters
        expr: sum by (job) (increase(tenant_purge_dead_letters_total[30m])) > 0
        labels: { severity: info }
        annotations:
          summary: "A dead letter was stored."
          description: "Read it with `tenant-purge dlq list`."
