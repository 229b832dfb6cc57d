#!/usr/bin/env bash
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --ntasks-per-node=1
#
# Runs a command once on each node. If it hangs, ccld stops it and the job is requeued, so it should resume from a checkpoint.
#
#   CCLD_ANALYZER=head-node:7770 sbatch --nodes 4 --gpus-per-node 8 requeue.sbatch ./launch.sh
#
# CCLD_MAX_REQUEUES is the cap, 3 unless given. With CCLD_URL, the requeued job avoids `ccld status --exclude`'s hosts.
# Reports and evidence go in ccld-JOBID, in the working directory, which all of the nodes must share.

# These are prefixed so as not to change a variable that the user has exported to the job.
ccld=/opt/ccld/bin/ccld
ccld_most=${CCLD_MAX_REQUEUES:-3}
ccld_folder=$PWD/ccld-${SLURM_JOB_ID:?submit this script with sbatch}
ccld_attempt=$ccld_folder/attempt-${SLURM_RESTART_COUNT:-0}

say() { echo "ccld: $*" >&2; }
give_up() { say "$2"; exit "$1"; }
# `ccld run` makes this folder just before it stops a job.
stopped() { compgen -G "ccld-$SLURM_JOB_ID/${ccld_attempt##*/}/ccld-evidence-*" >/dev/null; }

[ $# -gt 0 ] || give_up 2 "error: there is no command. Give it after the script's name."
[[ $ccld_most =~ ^(0|[1-9][0-9]{0,5})$ ]] || give_up 2 "error: CCLD_MAX_REQUEUES is not a count. Give one such as 3."
[ -n "${CCLD_ANALYZER-}${CCLD_CONFIG-}" ] || [ "${SLURM_JOB_NUM_NODES:-1}" = 1 ] ||
  give_up 2 "error: a job on several nodes needs an analyzer. Set CCLD_ANALYZER to its HOST:PORT."
mkdir -p "$ccld_attempt" ||
  give_up 2 "error: cannot make $ccld_attempt. Submit the job from a directory that you can write."

# srun's status is its tasks' highest, so one node's death by a signal hides the others' 124. And a node that is itself
# stuck keeps srun waiting. Its --wait is no cure: that would also kill a healthy node that is last to finish.
srun "$ccld" run --on-hang stop --report "$ccld_attempt/report.json" -- "$@" &
step=$! deadline=
patience_s=60 # to save the evidence and end its ranks, a node takes up to 26 s
while kill -0 $step 2>/dev/null && [ $SECONDS -lt "${deadline:-$((SECONDS + 2))}" ]; do
  [ -n "$deadline" ] || ! stopped || deadline=$((SECONDS + patience_s))
  sleep 0.2
done
if ! kill -0 $step 2>/dev/null; then
  wait $step
  status=$?
  [ $status = 124 ] || { [ $status != 0 ] && stopped; } || exit $status
fi

# Counted here, since SLURM_RESTART_COUNT also counts preemptions and failed nodes.
hangs=$(echo "${ccld_attempt##*/}" >>"$ccld_folder/hangs" && wc -l <"$ccld_folder/hangs") ||
  give_up 124 "the job hung, and is not requeued, since $ccld_folder/hangs cannot be written."
[ "$hangs" -le "$ccld_most" ] ||
  give_up 124 "the job hung, and is not requeued, since CCLD_MAX_REQUEUES is $ccld_most. The evidence is in $ccld_folder."

hosts=
if [ -n "${CCLD_URL-}" ] && hosts=$(timeout 10 "$ccld" status --exclude) && [ -n "$hosts" ]; then
  given=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %x)
  hosts=${given:+$given,}$hosts
fi
say "the job hung: requeue $hangs of $ccld_most${hosts:+, avoiding $hosts}. The evidence is in $ccld_attempt."
trap '' TERM # which the requeue sends to this script
scontrol requeue "$SLURM_JOB_ID" || exit 124
[ -z "$hosts" ] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$hosts"
exit 124
