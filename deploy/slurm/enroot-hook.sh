#!/usr/bin/env bash
# Turns ccld's probe on for `enroot start`, whose container inherits no variable. A hook that fails stops the container.

prolog=/etc/ccld/task-prolog

# TaskProlog handles pyxis containers. Variables set here would override the job's own PYTHONPATH.
[ -z "${PYXIS_RUNTIME_PATH-}" ] || exit 0

add_variables() {
  local existing name
  mapfile -t existing < <(grep -E '^(PYTHONPATH|NCCL_PROFILER_PLUGIN|CCLD_RING_DIR)=' "$ENROOT_ENVIRON")
  env -i "${existing[@]}" "$prolog" | sed -n 's/^export //p'
  # Pass on the job's name, but not Slurm's variables: programs that see them assume that srun launched them.
  for name in CCLD_JOB CCLD_HANG_AFTER CCLD_DETAIL; do
    [ -z "${!name-}" ] || grep -q "^$name=" "$ENROOT_ENVIRON" || printf '%s=%s\n' "$name" "${!name}"
  done
  if [ -z "${CCLD_JOB-}" ] && [ -n "${SLURM_JOB_ID-}" ] && ! grep -q -E '^(CCLD_JOB|SLURM_JOB_ID)=' "$ENROOT_ENVIRON"; then
    echo "CCLD_JOB=slurm-$SLURM_JOB_ID.${SLURM_STEP_ID-batch}"
  fi
}

{ added=$(add_variables) && printf '%s\n' "$added" >>"$ENROOT_ENVIRON"; } 2>/dev/null || :
exit 0
