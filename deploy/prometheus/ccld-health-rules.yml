# Alerts on ccld's own health. Training continues during all of them, but ccld may miss faults.
# The alerts on agents count the affected agents, so that one cause fires one alert on a cluster of any size.
groups:
  - name: ccld-health
    rules:
      - alert: CcldAnalyzerDown
        expr: |
          max by (instance) (up{job="ccld-analyzer"} == 0 or ccld_review_age_seconds > 30)
        for: 5m
        labels: {severity: critical}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldanalyzerdown
          summary: The analyzer at {{ $labels.instance }} is down or stuck, so hangs are not detected
          description: Read `journalctl -u ccld-analyzer`. If the analyzer is running, check Prometheus's token and CA.

      # The analyzer periodically tries to stop shedding load. max_over_time keeps the alert from flapping then.
      - alert: CcldAnalyzerOverloaded
        expr: |
          max by (instance) (
            max_over_time(ccld_shedding[5m]) == 1
            or rate(ccld_batch_lag_seconds_sum[5m]) / rate(ccld_batch_lag_seconds_count[5m]) > 1
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldanalyzeroverloaded
          summary: The analyzer at {{ $labels.instance }} is overloaded, so verdicts are late and slowdowns may be missed
          description: Give the analyzer its own core, or divide the jobs among more analyzers.

      - alert: CcldDatabaseBehind
        expr: max by (instance) (ccld_database_behind) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#cclddatabasebehind
          summary: The analyzer at {{ $labels.instance }} cannot save to its database
          description: Diagnosis continues, but a restart would lose unsaved data. The analyzer's log has the error.

      - alert: CcldWebhookFailing
        expr: |
          sum by (instance) (increase(ccld_webhook_deliveries_total{outcome!="delivered"}[15m])) > 0
          or sum by (instance) (min_over_time(ccld_webhook_queue_length[5m])) > 0
            and on (instance) increase(ccld_webhook_retries_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldwebhookfailing
          summary: The analyzer at {{ $labels.instance }} cannot deliver its webhook events
          description: The analyzer's log has the receiver's answer. The status page has the diagnoses.

      - alert: CcldRecordsDropped
        expr: sum by (instance) (rate(ccld_dropped_records_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldrecordsdropped
          summary: Ranks overwrite {{ $value | humanize }} records a second before the agents read them
          description: Check that the agents get CPU time. The Health dashboard shows the hosts and the jobs.

      - alert: CcldAgentsSilent
        expr: sum by (instance) (ccld_silent_agents) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldagentssilent
          summary: The agents on {{ $value }} host(s) have stopped reporting ranks that were running
          description: >-
            Those ranks may be healthy. Check that these hosts answer and that their agents are running:
            {{- range $place, $silent := printf "ccld_silent_agent_info{instance=%q}" $labels.instance | query
              | sortByLabel "host" }}{{ if lt $place 8 }} {{ $silent.Labels.host }}{{ end }}{{ end }}

      - alert: CcldAgentsRefused
        expr: sum by (instance, reason) (rate(ccld_refusals_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldagentsrefused
          summary: The analyzer at {{ $labels.instance }} keeps refusing agents ({{ $labels.reason }})
          description: >-
            {{ if eq $labels.reason "token" }}Give the agents the analyzer's token.
            {{- else if eq $labels.reason "no_room" }}The analyzer is full. Add another analyzer.
            {{- else }}Check that the analyzer is not older than the agents.{{ end }} Its log names the agents.

      - alert: CcldAgentsCutOff
        expr: |
          count(ccld_agent_connected == 0 or ccld_agent_read_age_seconds > 30)
          unless on () up{job="ccld-analyzer"} == 0
          unless on () rate(ccld_refusals_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldagentscutoff
          summary: "{{ $value }} agent(s) are running, but report to no analyzer"
          description: The Health dashboard lists them. Run `journalctl -u ccld-agent` on one host to see the cause.

      # A few nodes of a large cluster are always down. A job on a node with no agent fires CcldJobUndiagnosed.
      - alert: CcldAgentsDown
        expr: 1 - avg(up{job="ccld-agent"}) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldagentsdown
          summary: "{{ $value | humanizePercentage }} of the agents do not answer Prometheus"
          description: The Health dashboard lists them. Check that they are running with --metrics.

      - alert: CcldCollectorFailing
        expr: count by (collector) (ccld_agent_collector_up == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldcollectorfailing
          summary: The {{ $labels.collector }} collector fails in {{ $value }} agent(s), so diagnoses lack its evidence
          description: The Health dashboard lists them. Check the driver and the agent's privileges on those hosts.
