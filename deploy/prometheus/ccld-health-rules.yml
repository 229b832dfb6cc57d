# ccld's own health. Training goes on through all of these, with less watching it.
# Alerts on agents count them, so that one cause is one alert on a cluster of any size.
groups:
  - name: ccld-health
    rules:
      - alert: CcldAnalyzerDown
        expr: |
          max by (instance) (up{job="ccld-analyzer"} == 0 or ccld_review_age_seconds > 30)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The analyzer at {{ $labels.instance }} does not answer or reviews no job, so hangs go unnoticed
          description: Read `journalctl -u ccld-analyzer`. If it runs, check the token and the CA that Prometheus uses.

      # It tries now and then to stop shedding, so a look back keeps this from flapping.
      - alert: CcldAnalyzerOverloaded
        expr: |
          max by (instance) (
            max_over_time(ccld_shedding[5m]) == 1
            or rate(ccld_batch_lag_seconds_sum[5m]) / rate(ccld_batch_lag_seconds_count[5m]) > 1
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The analyzer at {{ $labels.instance }} is overloaded, so verdicts are late and slowdowns may be missed
          description: Give it a core of its own, or share the jobs among more analyzers.

      - alert: CcldDatabaseBehind
        expr: max by (instance) (ccld_database_behind) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The analyzer at {{ $labels.instance }} cannot save to its database
          description: Diagnosis goes on, but a restart would lose what is unsaved. Its log has the database's error.

      - alert: CcldWebhookFailing
        expr: |
          sum by (instance) (increase(ccld_webhook_deliveries_total{outcome!="delivered"}[15m])) > 0
          or sum by (instance) (min_over_time(ccld_webhook_queue_length[5m])) > 0
            and on (instance) increase(ccld_webhook_retries_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The webhook of the analyzer at {{ $labels.instance }} does not take its events
          description: The analyzer's log has the receiver's answer. The status page has the diagnoses.

      - alert: CcldRecordsDropped
        expr: sum by (instance) (rate(ccld_dropped_records_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Rings overflow before agents read them, by {{ $value | humanize }} records a second
          description: Check that the agents get CPU. The health dashboard shows the hosts and the jobs.

      - alert: CcldAgentsSilent
        expr: sum by (instance) (ccld_silent_agents) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Agents have stopped reporting running ranks on {{ $value }} host(s)
          description: >-
            This is no evidence against those ranks. See whether the hosts answer, and their agents run:
            {{- range $place, $silent := printf "ccld_silent_agent_info{instance=%q}" $labels.instance | query
              | sortByLabel "host" }}{{ if lt $place 8 }} {{ $silent.Labels.host }}{{ end }}{{ end }}

      - alert: CcldAgentsRefused
        expr: sum by (instance, reason) (rate(ccld_refusals_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The analyzer at {{ $labels.instance }} keeps refusing agents ({{ $labels.reason }})
          description: >-
            {{ if eq $labels.reason "token" }}Give them its token.
            {{- else if eq $labels.reason "no_room" }}It is full: add an analyzer.
            {{- else }}Check that its ccld is no older than theirs.{{ end }} Its log names them.

      - alert: CcldAgentsCutOff
        expr: |
          count(ccld_agent_connected == 0 or ccld_agent_read_age_seconds > 30)
          unless on () up{job="ccld-analyzer"} == 0
          unless on () rate(ccld_refusals_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} agent(s) run, and report to no analyzer"
          description: The health dashboard lists them. `journalctl -u ccld-agent` on one gives the cause and the cure.

      # A few nodes of a large cluster are always down. A job that lands on one without an agent has its own alert.
      - alert: CcldAgentsDown
        expr: 1 - avg(up{job="ccld-agent"}) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the agents do not answer Prometheus"
          description: The health dashboard lists them. Check that they run, with --metrics.

      - alert: CcldCollectorFailing
        expr: count by (collector) (ccld_agent_collector_up == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.collector }} collector fails in {{ $value }} agent(s), so verdicts lack its evidence
          description: The health dashboard lists them. Check the driver there, and the agent's rights.
