# Background processes. The file `processes` has a line for each, with the server's first.
# The file `leftovers` names any files that a server leaves outside its directory.

readonly start_seconds=180 stop_seconds=60

# Prints when a live process began, which tells it from a later one with the same id.
birth() {
    local stat fields
    { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return 0
    read -ra fields <<<"${stat##*) }"
    # A zombie keeps its ports and file locks until its last thread has gone.
    if [[ ${fields[0]} != Z || ${fields[17]} -gt 1 ]]; then echo "${fields[19]}"; fi
}

alive() { [[ -n $2 && $(birth "$1") == "$2" ]]; }

# Runs a command in a process group of its own. The last one spawned is the server.
spawn() {
    setsid "$@" </dev/null >>log 2>&1 &
    server_pid=$!
    disown
    local earlier=
    if [[ -f processes ]]; then earlier=$(<processes); fi
    printf '%s %s\n%s\n' "$server_pid" "$(birth "$server_pid")" "$earlier" >processes
}

server_runs() {
    local pid born
    [[ -f processes ]] && read -r pid born <processes && alive "$pid" "$born"
}

# Polls a command until it succeeds.
await() {
    local deadline=$((SECONDS + start_seconds))
    until "$@"; do
        server_runs || fail "$name ended while starting; the end of $dir/log follows"
        ((SECONDS < deadline)) || fail "$name is not ready after $start_seconds s; the end of $dir/log follows"
        sleep 0.1
    done
}

await_log() { await grep -qF "$1" log; }

end_processes() {
    local signal=$1 pid born deadline=$((SECONDS + stop_seconds))
    [[ -f processes ]] || return 0
    while read -r pid born; do
        alive "$pid" "$born" || continue
        # CONT lets a paused server act on the signal. Either fails if it has just ended.
        { kill "-$signal" -- "-$pid" && kill -CONT -- "-$pid"; } 2>/dev/null || true
        while alive "$pid" "$born"; do
            if ((SECONDS >= deadline)); then
                if [[ $signal != KILL ]]; then end_processes KILL; fi
                fail "process $pid did not end within $stop_seconds s of SIG$signal"
            fi
            sleep 0.05
        done
    done <processes
    rm -f processes
    if [[ -f leftovers ]]; then xargs rm -f <leftovers; fi
}
