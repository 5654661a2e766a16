# shellcheck shell=bash
# What the cases of the differential test are written with. $N is a job name that no other case has.

# submit FLAG...: sets J to the job's id, and has the job cancelled when the case ends.
submit() {
    J=$(sbatch --parsable -J "$N" "$@") || exit
    all+=("$J")
}
trap '((${#all[@]} == 0)) || scancel "${all[@]}"' EXIT
all=()

held() { submit -H --wrap true "$@"; }
script() { printf '%s\n' '#!/bin/bash' "$@" >job.sh; }
show() { squeue -h -t all -j "$J" -o "$1"; }

# within COMMAND...: waits until it succeeds.
within() {
    for _ in $(seq 900); do
        "$@" && return
        sleep 0.2
    done
    echo "gave up on: $*"
    return 1
}
prints() { [[ $("${@:2}") == "$1" ]]; }
until_shown() { within prints "$2" show "$1"; }
# Slurm calls a job "allocation" until all of its record has been written.
is_recorded() {
    local states
    states=$(sacct -nP -j "$J" -o State,JobName)
    [[ $states && ! $states =~ PENDING|RUNNING|allocation && -z $(squeue -h -j "$J") ]]
}
ended() { within is_recorded; }
# recorded_tasks COUNT: Slurm may write an array's last task only after the array has ended.
count_tasks() { sacct -nXP -j "$J" -o State | grep -c -E 'COMPLETED|FAILED'; }
recorded_tasks() { within prints "$1" count_tasks; }

# batch FLAG...: runs a job to its end, and prints its output.
batch() {
    submit -o out "$@"
    within prints '' squeue -h -j "$J"
    grep -v -E '^(srun|slurmstepd|berth)' out || true
}
# variables NAMES FLAG...: prints those of SLURM_* that the script has.
variables() { batch --wrap "env | grep -E '^SLURM_($1)=' | sort" "${@:2}"; }
record() { ended && sacct -nP -j "$J" -o "$@"; }
# keys KEYS: those of `scontrol show job`.
keys() { scontrol show job "$J" | tr ' ' '\n' | grep -E "^($1)="; }
