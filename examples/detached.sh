#!/usr/bin/env bash
# A detached command keeps running, with its output whole, while its coordinator is killed and
# started again. Needs `moorage` on the PATH.
set -euo pipefail

folder=$(mktemp -d)
cd "$folder"
export MOORAGE_DIR=$folder/state

clean_up() {
    for pid in ${worker:-} ${coordinator:-}; do
        kill "$pid" 2>/dev/null && wait "$pid" || true
    done
    rm -rf "$folder"
}
trap clean_up EXIT

# Tries a command until it succeeds, for up to two minutes.
await() {
    local deadline=$((SECONDS + 120))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "gave up waiting for: $*" >&2; exit 1; }
        sleep 0.1
    done
}

# Stands for a long training run. It also keeps its own copy of what it prints, to compare with.
cat >train.py <<'EOF'
import itertools, os, time

with open("own.log", "w") as own:
    for step in itertools.count(1):
        print("step", step, flush=True)
        print("step", step, file=own, flush=True)
        if os.path.exists("stop"):
            break
        time.sleep(0.02)
EOF
await_step() { await grep -qx "step $1" own.log; }
steps() { wc -l <own.log; }

moorage coordinator &
coordinator=$!
moorage worker --workers 1 &
worker=$!
await moorage status

# --wait: the worker may not have joined yet.
job=$(moorage run --detach --wait -- python train.py)
await_step 20
echo "job $job is running"

kill -KILL "$coordinator"
wait "$coordinator" 2>/dev/null || true
echo "killed the coordinator at step $(steps)"
await_step $(($(steps) + 50))
echo "with no coordinator, the job reached step $(steps)"

moorage coordinator &
coordinator=$!
await moorage status
await_step $(($(steps) + 20))
echo "with a new coordinator, the job reached step $(steps)"

touch stop
moorage logs --follow "$job" >followed.log
moorage wait "$job"
diff own.log followed.log
echo "the output is whole: $(steps) lines"
