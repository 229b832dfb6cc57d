# A diagnosis fires at most one of these alerts, with its own severity. One of severity `info` fires none.
# `rank` and `host` list what is convicted, which for a port that is down may be a host and no rank.
# Suspects are in `suspect_rank` and `suspect_host`. A host that is only there must not be drained.
#
# Waits are counted from the fault's start and not with `for`, which would begin again whenever a verdict is refined.
groups:
  - name: ccld-jobs
    rules:
      # 1 while the diagnosis is open, and 0 once its job has ended. The labels stay, so the alert stays the same one.
      - record: ccld:diagnosis:open
        expr: |
          max without (state) (
            ccld_diagnosis_info{severity!="info", state="open"}
            or 0 * ccld_diagnosis_info{severity!="info", state="resolved"}
          )
          * on (instance) group_left (page) ccld_analyzer_info

      # Those that are worth an alert and ask for no drain. A crash ends its job at once, and is told of for 5 minutes.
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
          summary: >-
            Drain {{ $labels.host }}: its hardware
            {{ if match "_slow$" $labels.class }}slows{{ else }}has stopped{{ end }}
            {{ with $labels.rank }}rank {{ . }} of {{ end }}job {{ $labels.job_name }}
          description: &description >-
            {{ $labels.class }}/{{ $labels.cause }} in job {{ $labels.job_key }}, attempt {{ $labels.attempt }}.
            {{- if eq $value 0.0 }} The job has ended.{{ end }}
            {{- if $labels.suspect_rank }} Suspected, and not convicted: rank {{ $labels.suspect_rank }}
            {{- with $labels.suspect_host }} on {{ . }}{{ end }}.{{ end }}
            Remedy: {{ $labels.remedy }}.
          status_page: &status_page "{{ $labels.page }}/#/diagnoses/{{ $labels.id }}"

      - alert: CcldJobHung
        expr: |
          ccld:diagnosis:due{rank!="", class!~"undetermined|.*_slow", cause!~"exited|.*_mismatch"}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} hangs on rank {{ $labels.rank }}{{ with $labels.host }} on {{ . }}{{ end }}
          description: *description
          status_page: *status_page

      - alert: CcldJobHungNoCulprit
        expr: |
          ccld:diagnosis:due{rank="", class!~"undetermined|.*_slow", cause!~"exited|.*_mismatch"}
        annotations:
          summary: Job {{ $labels.job_name }} hangs, and the evidence convicts no rank
          description: *description
          status_page: *status_page

      - alert: CcldRankExited
        expr: ccld:diagnosis:due{cause="exited"}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} has lost {{ with $labels.rank }}rank {{ . }}{{ else }}a rank{{ end }}
            {{- with $labels.host }} on {{ . }}{{ end }}
          description: *description
          status_page: *status_page

      - alert: CcldCallsDiffer
        expr: ccld:diagnosis:due{cause=~".*_mismatch"}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} may be computing wrong numbers: its ranks' calls differ
            {{- with $labels.rank }}, at rank {{ . }}{{ end }}{{ with $labels.host }} on {{ . }}{{ end }}
          description: *description
          status_page: *status_page

      - alert: CcldJobSlow
        expr: |
          ccld:diagnosis:due{class=~".*_slow"} and on (instance, id) time() - ccld_diagnosis_start_time_seconds > 300
        annotations:
          summary: >-
            Job {{ $labels.job_name }} is slow
            {{- with printf "ccld_diagnosis_slowdown_ratio{instance=%q, id=%q}" $labels.instance $labels.id | query }}
            by {{ . | first | value | humanizePercentage }} of its step time{{ end }}
            {{- with $labels.rank }}, because of rank {{ . }}{{ end }}{{ with $labels.host }} on {{ . }}{{ end }}
          description: *description
          status_page: *status_page

      # Agents that fall silent can blind hundreds of jobs at once, so they have one alert, CcldAgentsSilent.
      - alert: CcldJobUndiagnosed
        expr: |
          ccld:diagnosis:due{class="undetermined"}
            and on (instance, id) time() - ccld_diagnosis_start_time_seconds > 120
          unless (
            ccld:diagnosis:due{cause="telemetry_missing"} and on (instance) ccld_silent_agents > 0
              unless on (instance, attempt_id) ccld_job_ranks{state="silent"} == 0
          )
        annotations:
          summary: ccld cannot see enough of job {{ $labels.job_name }} to tell what is wrong
          description: *description
          status_page: *status_page
