# A diagnosis fires at most one of these alerts, with its own severity. A diagnosis of severity `info` fires none.
# `rank` and `host` list the culprits and the blamed hosts. If a port is down, `host` may be set while `rank` is empty.
# `suspect_rank` and `suspect_host` list the suspects. Never drain a host that is only in `suspect_host`.
#
# Delays count from the fault's start. They do not use `for`, which would restart whenever a verdict is refined.
groups:
  - name: ccld-jobs
    rules:
      # This is 1 while the diagnosis is open, and 0 after its job ends. The labels do not change, so no new alert fires.
      - record: ccld:diagnosis:open
        expr: |
          max without (state) (
            ccld_diagnosis_info{severity!="info", state="open"}
            or 0 * ccld_diagnosis_info{severity!="info", state="resolved"}
          )
          * on (instance) group_left (page) ccld_analyzer_info

      # These diagnoses need an alert, but no drain. A crash ends its job at once, so a critical alert stays 5 minutes.
      - record: ccld:diagnosis:due
        expr: |
          ccld:diagnosis:open{remedy!="drain_host", severity="critical"}
            unless on (instance, id) time() - ccld_diagnosis_end_time_seconds > 300
          or
          ccld:diagnosis:open{remedy!="drain_host", severity="warning"} == 1
            and on (instance, id) time() - ccld_diagnosis_start_time_seconds > 30

      - alert: CcldDrainHost
        expr: ccld:diagnosis:open{remedy="drain_host"}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#cclddrainhost
          summary: >-
            Drain {{ $labels.host }}: its hardware
            {{ if match "_slow$" $labels.class }}slows{{ else }}has stopped{{ end }}
            {{ with $labels.rank }}rank {{ . }} of {{ end }}job {{ $labels.job_name }}
          description: &description >-
            {{ $labels.class }}/{{ $labels.cause }} in job {{ $labels.job_key }}, attempt {{ $labels.attempt }}.
            {{- if eq $value 0.0 }} The job has ended.{{ end }}
            {{- if $labels.suspect_rank }} Only suspected: rank {{ $labels.suspect_rank }}
            {{- with $labels.suspect_host }} on {{ . }}{{ end }}.{{ end }}
            Remedy: {{ $labels.remedy }}.
          status_page: &status_page "{{ $labels.page }}/#/diagnoses/{{ $labels.id }}"

      - alert: CcldJobHung
        expr: |
          ccld:diagnosis:due{rank!="", class!~"undetermined|.*_slow", cause!~"exited|.*_mismatch"}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobhung
          summary: >-
            Job {{ $labels.job_name }} hangs on rank {{ $labels.rank }}{{ with $labels.host }} on {{ . }}{{ end }}
          description: *description
          status_page: *status_page

      - alert: CcldJobHungNoCulprit
        expr: |
          ccld:diagnosis:due{rank="", class!~"undetermined|.*_slow", cause!~"exited|.*_mismatch"}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobhungnoculprit
          summary: Job {{ $labels.job_name }} hangs, and ccld has found no culprit
          description: *description
          status_page: *status_page

      - alert: CcldRankExited
        expr: ccld:diagnosis:due{cause="exited"}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldrankexited
          summary: >-
            Job {{ $labels.job_name }} has lost {{ with $labels.rank }}rank {{ . }}{{ else }}a rank{{ end }}
            {{- with $labels.host }} on {{ . }}{{ end }}
          description: *description
          status_page: *status_page

      - alert: CcldCallsDiffer
        expr: ccld:diagnosis:due{cause=~".*_mismatch"}
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldcallsdiffer
          summary: >-
            Job {{ $labels.job_name }} may be computing wrong numbers: its ranks' calls differ
            {{- with $labels.rank }}, at rank {{ . }}{{ end }}{{ with $labels.host }} on {{ . }}{{ end }}
          description: *description
          status_page: *status_page

      - alert: CcldJobSlow
        expr: |
          ccld:diagnosis:due{class=~".*_slow"} and on (instance, id) time() - ccld_diagnosis_start_time_seconds > 300
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobslow
          summary: >-
            Job {{ $labels.job_name }} is slow
            {{- with printf "ccld_diagnosis_slowdown_ratio{instance=%q, id=%q}" $labels.instance $labels.id | query }}
            by {{ . | first | value | humanizePercentage }} of its step time{{ end }}
            {{- with $labels.rank }}, because of rank {{ . }}{{ end }}{{ with $labels.host }} on {{ . }}{{ end }}
          description: *description
          status_page: *status_page

      # Silent agents can affect hundreds of jobs at once, so they fire the single alert CcldAgentsSilent instead.
      - alert: CcldJobUndiagnosed
        expr: |
          ccld:diagnosis:due{class="undetermined"}
            and on (instance, id) time() - ccld_diagnosis_start_time_seconds > 120
          unless (
            ccld:diagnosis:due{cause="telemetry_missing"} and on (instance) ccld_silent_agents > 0
              unless on (instance, attempt_id) ccld_job_ranks{state="silent"} == 0
          )
        annotations:
          runbook_url: file:///etc/prometheus/ccld-runbook.md#ccldjobundiagnosed
          summary: ccld has too little evidence to diagnose job {{ $labels.job_name }}
          description: *description
          status_page: *status_page
