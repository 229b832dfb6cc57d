# List each agent's --metrics address here. Prometheus reloads this file when it changes. To list all Slurm nodes:
#   sinfo --Node --noheader --format='- targets: ["%N:7772"]' | sort -u > ccld-agents.yml
- targets: []
