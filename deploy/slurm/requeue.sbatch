#!/usr/bin/env bash
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --ntasks-per-node=1
#
# Runs a command once on each node. If it hangs, ccld stops it and the job is requeued, so it should resume from a checkpoint.
#
#   CCLD_ANALYZER=head-node:7770 sbatch --nodes 4 --gpus-per-node 8 requeue.sbatch ./launch.sh
#
# CCLD_MAX_REQUEUES limits the requeues (default 3). With CCLD_URL, the job then avoids the hosts that should be drained.
# Reports and evidence go in ccld-JOBID, in the working directory, which all of the nodes must share.

# These names have a prefix so that they do not overwrite a variable that the user exported to the job.
ccld=/opt/ccld/bin/ccld
ccld_max=${CCLD_MAX_REQUEUES:-3}
ccld_folder=$PWD/ccld-${SLURM_JOB_ID:?submit this script with sbatch}
ccld_attempt=$ccld_folder/attempt-${SLURM_RESTART_COUNT:-0}

say() { echo "ccld: $*" >&2; }
give_up() { say "$2"; exit "$1"; }
# `ccld run` makes this folder just before it stops a job.
stopped() { compgen -G "ccld-$SLURM_JOB_ID/${ccld_attempt##*/}/ccld-evidence-*" >/dev/null; }

[ $# -gt 0 ] || give_up 2 "error: there is no command. Give it after the script's name."
[[ $ccld_max =~ ^(0|[1-9][0-9]{0,5})$ ]] || give_up 2 "error: CCLD_MAX_REQUEUES is not a count. Give one such as 3."
[ -n "${CCLD_ANALYZER-}${CCLD_CONFIG-}" ] || [ "${SLURM_JOB_NUM_NODES:-1}" = 1 ] ||
  give_up 2 "error: a job on several nodes needs an analyzer. Set CCLD_ANALYZER to its HOST:PORT."
mkdir -p "$ccld_attempt" ||
  give_up 2 "error: cannot make $ccld_attempt. Submit the job from a directory that you can write."

# On a node where ccld is missing, the command runs unwatched. `shift 6` removes the arguments of `ccld run`.
ccld_or_plain='shopt -s execfail; exec "$0" "$@"; echo "ccld: warning: the job runs unwatched." >&2; shift 6; exec "$@"'

# srun exits with its tasks' highest status, so a task killed by a signal hides the others' 124. A stuck node also keeps
# srun waiting. srun's --wait is no fix, because it would also kill a healthy node that is last to finish.
srun bash -c "$ccld_or_plain" "$ccld" run --on-hang stop --report "$ccld_attempt/report.json" -- "$@" &
step=$! deadline=
grace_s=60 # a node takes up to 35 s to save the evidence and stop its ranks
while kill -0 $step 2>/dev/null && [ $SECONDS -lt "${deadline:-$((SECONDS + 2))}" ]; do
  [ -n "$deadline" ] || ! stopped || deadline=$((SECONDS + grace_s))
  sleep 0.2
done
if ! kill -0 $step 2>/dev/null; then
  wait $step
  status=$?
  [ $status = 124 ] || { [ $status != 0 ] && stopped; } || exit $status
fi

# Count the hangs in a file, because SLURM_RESTART_COUNT also counts preemptions and failed nodes.
hangs=$(echo "${ccld_attempt##*/}" >>"$ccld_folder/hangs" && wc -l <"$ccld_folder/hangs") ||
  give_up 124 "the job hung, and is not requeued, since $ccld_folder/hangs cannot be written."
[ "$hangs" -le "$ccld_max" ] ||
  give_up 124 "the job hung, and is not requeued, since CCLD_MAX_REQUEUES is $ccld_max. The evidence is in $ccld_folder."

# Prints the hosts to drain that Slurm knows, one on each line. Slurm refuses a whole list that has an unknown name.
hosts_to_drain() {
  local names
  names=$(timeout 10 "$ccld" status --exclude) && [ -n "$names" ] || return
  sinfo --all --noheader --Node --format %N | sort -u | grep -F -x "${names//,/$'\n'}"
}
job_field() { squeue --noheader --states all --jobs "$job" --format "$1"; }
expanded() { [ -z "$1" ] || scontrol show hostnames "$1"; }
# Slurm holds a job that can never start, until a person releases it. So count the nodes that would be left and that
# surely suit the job: those in its partition with the same GPUs as its current nodes, and the same features if required.
can_start_without() {
  local excluded format='%N %G' nodes kinds left
  excluded=$(expanded "$1")
  [ "$(job_field %f)" = '(null)' ] || format+=' %f'
  nodes=$(sinfo --noheader --Node --format "$format" ${SLURM_JOB_PARTITION:+--partition "$SLURM_JOB_PARTITION"} | sort -u)
  kinds=$(sinfo --all --noheader --Node --format "$format" ${SLURM_JOB_NODELIST:+--nodes "$SLURM_JOB_NODELIST"} |
    while read -r _ kind; do echo "$kind"; done | sort -u)
  left=$(while read -r node kind; do [[ $'\n'$kinds$'\n' != *$'\n'"$kind"$'\n'* ]] || echo "$node"; done <<<"$nodes" |
    grep -v -F -x "$excluded" | grep -c .)
  [ "$left" -ge "${SLURM_JOB_NUM_NODES:-1}" ] && ! expanded "$(job_field %n)" | grep -q -F -x "$excluded"
}

# The last member of an array has the array's own id, and requeuing that id would requeue every member.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
unset "${!SQUEUE_@}" "${!SINFO_@}" # the user's filters could hide this job, or nodes
hosts=$([ -z "${CCLD_URL-}" ] || hosts_to_drain | paste -s -d ,)
if [ -n "$hosts" ] && ! { given=$(job_field %x) && can_start_without "${given:+$given,}$hosts"; }; then
  say "warning: the job may run on $hosts again, since it might never start if they were excluded."
  hosts=
fi

say "the job hung: requeue $hangs of $ccld_max. The evidence is in $ccld_attempt."
trap '' TERM # the requeue sends SIGTERM to this script
scontrol requeue "$job" || give_up 124 "error: Slurm did not requeue the job."
# Exclusions can be set only now that the job is pending. It needs no hold: it cannot start until this script has ended.
if [ -n "$hosts" ]; then
  scontrol update JobId="$job" ExcNodeList="${given:+$given,}$hosts" ||
    give_up 124 "warning: the job may run on $hosts again, since Slurm refused to exclude them."
  say "the job is requeued, avoiding $hosts."
fi
exit 124
