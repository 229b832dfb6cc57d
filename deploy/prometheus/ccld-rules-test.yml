# promtool test rules ccld-rules-test.yml
rule_files: [ccld-job-rules.yml, ccld-health-rules.yml]
evaluation_interval: 1m

tests:
  - name: a stall warns, turns critical, and keeps its alert for 5 minutes after its job is stopped
    interval: 1m
    input_series:
      - &analyzer {series: 'ccld_analyzer_info{instance="head:7771", page="http://head:7771"}', values: 1x30}
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", job_name="llama", job_key="slurm-7.0", attempt="0", class="not_entered", cause="stalled", remedy="investigate", rank="3", host="node-b", severity="warning", state="open"}'
        values: 1x4 stale
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", job_name="llama", job_key="slurm-7.0", attempt="0", class="not_entered", cause="stalled", remedy="investigate", rank="3", host="node-b", severity="critical", state="open"}'
        values: _x5 1 1 stale
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", job_name="llama", job_key="slurm-7.0", attempt="0", class="not_entered", cause="stalled", remedy="investigate", rank="3", host="node-b", severity="critical", state="resolved"}'
        values: _x7 1x15
      - &start {series: 'ccld_diagnosis_start_time_seconds{instance="head:7771", id="d1"}', values: 0x30}
      - {series: 'ccld_diagnosis_end_time_seconds{instance="head:7771", id="d1"}', values: _x7 420x15}
    alert_rule_test:
      - {alertname: CcldJobHung, eval_time: 0m}
      - alertname: CcldJobHung
        eval_time: 1m
        exp_alerts:
          - exp_labels:
              <<:
                - &llama {instance: "head:7771", job_name: llama, job_key: slurm-7.0, attempt: 0}
                - &page {page: "http://head:7771"}
                - &rank {rank: 3, host: node-b}
                - &stall {id: d1, class: not_entered, cause: stalled, remedy: investigate}
              severity: warning
            exp_annotations: &stall_text
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobhung
              summary: Job llama hangs on rank 3 on node-b
              description: "not_entered/stalled in job slurm-7.0, attempt 0. Remedy: investigate."
              status_page: &link http://head:7771/#/diagnoses/d1
      - alertname: CcldJobHung
        eval_time: 5m
        exp_alerts:
          - {exp_labels: {<<: [*llama, *page, *rank, *stall], severity: critical}, exp_annotations: *stall_text}
      - alertname: CcldJobHung
        eval_time: 12m
        exp_alerts:
          - exp_labels: {<<: [*llama, *page, *rank, *stall], severity: critical}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobhung
              status_page: *link
              summary: Job llama hangs on rank 3 on node-b
              description: "not_entered/stalled in job slurm-7.0, attempt 0. The job has ended. Remedy: investigate."
      - {alertname: CcldJobHung, eval_time: 13m}

  - name: a GPU that ended its job between two scrapes is one alert, which links to --public-url
    interval: 1m
    input_series:
      - {series: 'ccld_analyzer_info{instance="head:7771", page="https://ops.example/ccld"}', values: 1x30}
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", job_name="llama", job_key="slurm-7.0", attempt="0", class="hardware_fault", cause="gpu", remedy="drain_host", rank="3", host="node-b", severity="critical", state="resolved"}'
        values: 1x15
      - *start
      - {series: 'ccld_diagnosis_end_time_seconds{instance="head:7771", id="d1"}', values: 0x15}
    alert_rule_test:
      - alertname: CcldDrainHost
        eval_time: 14m
        exp_alerts:
          - exp_labels:
              {<<: [*llama, *rank], page: "https://ops.example/ccld", id: d1, class: hardware_fault, cause: gpu,
               remedy: drain_host, severity: critical}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#cclddrainhost
              summary: "Drain node-b: its hardware has stopped rank 3 of job llama"
              description: "hardware_fault/gpu in job slurm-7.0, attempt 0. The job has ended. Remedy: drain_host."
              status_page: https://ops.example/ccld/#/diagnoses/d1
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 1m, exp_samples: [{value: 1}]}

  - name: a port that is down names its host, although no rank is a culprit
    interval: 1m
    input_series:
      - {series: 'ccld_analyzer_info{instance="head:7771", page="https://ops.example/ccld"}', values: 1x2}
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", job_name="llama", job_key="slurm-7.0", attempt="0", class="hardware_fault", cause="link", remedy="drain_host", host="node-b", suspect_rank="8-15", severity="warning", state="open"}'
        values: 1x2
    alert_rule_test:
      - alertname: CcldDrainHost
        eval_time: 1m
        exp_alerts:
          - exp_labels:
              {<<: *llama, page: "https://ops.example/ccld", id: d1, class: hardware_fault, cause: link,
               remedy: drain_host, severity: warning, host: node-b, suspect_rank: 8-15}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#cclddrainhost
              summary: "Drain node-b: its hardware has stopped job llama"
              description: >-
                hardware_fault/link in job slurm-7.0, attempt 0. Only suspected: rank 8-15.
                Remedy: drain_host.
              status_page: https://ops.example/ccld/#/diagnoses/d1

  - name: suspects are never given as the host
    interval: 1m
    input_series:
      - *analyzer
      - *start
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", job_name="llama", job_key="slurm-7.0", attempt="0", class="hardware_fault", cause="host", remedy="investigate", suspect_rank="8-15", suspect_host="node-b", severity="warning", state="open"}'
        values: 1x5
    alert_rule_test:
      - alertname: CcldJobHungNoCulprit
        eval_time: 1m
        exp_alerts:
          - exp_labels:
              {<<: [*llama, *page], id: d1, class: hardware_fault, cause: host, remedy: investigate, severity: warning,
               suspect_rank: 8-15, suspect_host: node-b}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobhungnoculprit
              status_page: *link
              summary: Job llama hangs, and ccld has found no culprit
              description: >-
                hardware_fault/host in job slurm-7.0, attempt 0. Only suspected: rank 8-15 on node-b.
                Remedy: investigate.

  - name: a slowdown must last, and comes with its cost
    interval: 1m
    input_series:
      - *analyzer
      - *start
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", job_name="llama", job_key="slurm-7.0", attempt="0", class="computation_slow", cause="straggler", remedy="investigate", rank="3", host="node-b", severity="warning", state="open"}'
        values: 1x10
      - {series: 'ccld_diagnosis_slowdown_ratio{instance="head:7771", id="d1"}', values: 0.12x10}
    alert_rule_test:
      - {alertname: CcldJobSlow, eval_time: 5m}
      - alertname: CcldJobSlow
        eval_time: 6m
        exp_alerts:
          - exp_labels:
              {<<: [*llama, *page, *rank], id: d1, class: computation_slow, cause: straggler, remedy: investigate,
               severity: warning}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobslow
              status_page: *link
              summary: Job llama is slow by 12% of its step time, because of rank 3 on node-b
              description: "computation_slow/straggler in job slurm-7.0, attempt 0. Remedy: investigate."

  - name: a crash and a mismatch fire at once
    interval: 1m
    input_series:
      - *analyzer
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", job_name="llama", job_key="slurm-7.0", attempt="0", class="not_entered", cause="exited", remedy="restart_job", rank="3", host="node-b", severity="critical", state="open"}'
        values: "1"
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d2", job_name="llama", job_key="slurm-7.0", attempt="0", class="inconsistent", cause="size_mismatch", remedy="fix_code", rank="3", host="node-b", severity="critical", state="open"}'
        values: "1"
    alert_rule_test:
      - alertname: CcldRankExited
        eval_time: 0m
        exp_alerts:
          - exp_labels:
              {<<: [*llama, *page, *rank], id: d1, class: not_entered, cause: exited, remedy: restart_job,
               severity: critical}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldrankexited
              status_page: *link
              summary: Job llama has lost rank 3 on node-b
              description: "not_entered/exited in job slurm-7.0, attempt 0. Remedy: restart_job."
      - alertname: CcldCallsDiffer
        eval_time: 0m
        exp_alerts:
          - exp_labels:
              {<<: [*llama, *page, *rank], id: d2, class: inconsistent, cause: size_mismatch, remedy: fix_code,
               severity: critical}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldcallsdiffer
              summary: "Job llama may be computing wrong numbers: its ranks' calls differ, at rank 3 on node-b"
              description: "inconsistent/size_mismatch in job slurm-7.0, attempt 0. Remedy: fix_code."
              status_page: http://head:7771/#/diagnoses/d2
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 0m, exp_samples: [{value: 2}]}

  - name: severity info, and a healthy ccld, fire nothing
    interval: 1m
    input_series:
      - *analyzer
      - *start
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", class="not_entered", cause="busy", remedy="none", rank="0", severity="info", state="open"}'
        values: 1x30
      - {series: 'up{job="ccld-analyzer", instance="head:7771"}', values: 1x30}
      - {series: 'up{job="ccld-agent", instance="node-a:7772"}', values: 1x30}
      - {series: 'ccld_agent_connected{instance="node-a:7772"}', values: 1x5 0 0 1x22}
      - {series: 'ccld_dropped_records_total{instance="head:7771"}', values: 0 9000x29}
      - {series: 'ccld_shedding{instance="head:7771"}', values: 0 1 0x28}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m}

  - name: silent agents fire one alert for all jobs, but a job with no agent fires its own
    interval: 1m
    input_series:
      - *analyzer
      - {series: 'ccld_silent_agents{instance="head:7771"}', values: 2x10}
      - {series: 'ccld_silent_agent_info{instance="head:7771", host="node-b"}', values: 1x10}
      - {series: 'ccld_silent_agent_info{instance="head:7771", host="node-a"}', values: 1x10}
      - *start
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d1", attempt_id="a1", class="undetermined", cause="telemetry_missing", remedy="investigate", severity="warning", state="open"}'
        values: 1x10
      - {series: 'ccld_job_ranks{instance="head:7771", attempt_id="a1", state="silent"}', values: 16x10}
      - {series: 'ccld_diagnosis_start_time_seconds{instance="head:7771", id="d2"}', values: 0x10}
      - series: 'ccld_diagnosis_info{instance="head:7771", id="d2", attempt_id="a2", job_name="llama", job_key="slurm-7.0", attempt="0", class="undetermined", cause="telemetry_missing", remedy="investigate", severity="warning", state="open"}'
        values: 1x10
      - {series: 'ccld_job_ranks{instance="head:7771", attempt_id="a2", state="silent"}', values: 0x10}
    alert_rule_test:
      - alertname: CcldAgentsSilent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: "head:7771", severity: warning}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldagentssilent
              summary: The agents on 2 host(s) have stopped reporting ranks that were running
              description: >-
                Those ranks may be healthy. Check that these hosts answer and that their agents are running: node-a node-b
      - alertname: CcldJobUndiagnosed
        eval_time: 5m
        exp_alerts:
          - exp_labels:
              {<<: [*llama, *page], id: d2, attempt_id: a2, class: undetermined, cause: telemetry_missing,
               remedy: investigate, severity: warning}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobundiagnosed
              summary: ccld has too little evidence to diagnose job llama
              description: "undetermined/telemetry_missing in job slurm-7.0, attempt 0. Remedy: investigate."
              status_page: http://head:7771/#/diagnoses/d2

  - name: an analyzer that is down is one alert, however many agents have lost it
    interval: 1m
    input_series:
      - {series: 'up{job="ccld-analyzer", instance="head:7771"}', values: 0x20}
      - {series: 'ccld_agent_connected{instance="node-a:7772"}', values: 0x20}
      - {series: 'ccld_agent_connected{instance="node-b:7772"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS)
        eval_time: 20m
        exp_samples: [{labels: '{alertname="CcldAnalyzerDown", severity="critical"}', value: 1}]

  - name: a wrong token is one alert
    interval: 1m
    input_series:
      - {series: 'ccld_refusals_total{instance="head:7771", reason="token"}', values: 0+60x20}
      - {series: 'ccld_agent_connected{instance="node-a:7772"}', values: 0x20}
    alert_rule_test:
      - {alertname: CcldAgentsCutOff, eval_time: 20m}
      - alertname: CcldAgentsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: "head:7771", reason: token, severity: warning}
            exp_annotations:
              runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldagentsrefused
              summary: The analyzer at head:7771 keeps refusing agents (token)
              description: Give the agents the analyzer's token. Its log names the agents.

  - name: every other fault in ccld itself fires its alert
    interval: 1m
    input_series:
      - {series: 'ccld_review_age_seconds{instance="stuck:7771"}', values: 0+60x20}
      - {series: 'ccld_shedding{instance="shedding:7771"}', values: 1x7 0 1x12}
      - {series: 'ccld_batch_lag_seconds_sum{instance="lagging:7771"}', values: 0+200x20}
      - {series: 'ccld_batch_lag_seconds_count{instance="lagging:7771"}', values: 0+100x20}
      - {series: 'ccld_database_behind{instance="head:7771"}', values: 1x20}
      - {series: 'ccld_webhook_deliveries_total{instance="refused:7771", outcome="refused"}', values: 0x10 1x9}
      - {series: 'ccld_webhook_queue_length{instance="retrying:7771"}', values: 3x20}
      - {series: 'ccld_webhook_retries_total{instance="retrying:7771"}', values: 0+1x20}
      - {series: 'ccld_dropped_records_total{instance="head:7771"}', values: 0+600x20}
      - {series: 'up{job="ccld-agent", instance="node-a:7772"}', values: 1x20}
      - {series: 'up{job="ccld-agent", instance="node-b:7772"}', values: 0x20}
      - {series: 'ccld_agent_connected{instance="node-a:7772"}', values: 0x20}
      - {series: 'ccld_agent_collector_up{instance="node-a:7772", collector="nvml"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="CcldAnalyzerDown"}', value: 1}
          - {labels: '{alertname="CcldAnalyzerOverloaded"}', value: 2}
          - {labels: '{alertname="CcldDatabaseBehind"}', value: 1}
          - {labels: '{alertname="CcldWebhookFailing"}', value: 2}
          - {labels: '{alertname="CcldRecordsDropped"}', value: 1}
          - {labels: '{alertname="CcldAgentsDown"}', value: 1}
          - {labels: '{alertname="CcldAgentsCutOff"}', value: 1}
          - {labels: '{alertname="CcldCollectorFailing"}', value: 1}
