# The --metrics address of each agent. Prometheus reads this again when it changes. On Slurm, for every node:
#   sinfo --Node --noheader --format='- targets: ["%N:7772"]' | sort -u > ccld-agents.yml
- targets: []
