package=postgresql=18

install_server() { conda_install "$package"; }

# PostgreSQL refuses to run as root. In a user namespace it is nobody, and still owns its files.
unprivileged=()
if ((EUID == 0)); then unprivileged=(unshare --user --map-user=65534 --map-group=65534); fi

configure() {
    echo "$password" >password
    "${unprivileged[@]}" "$home/bin/initdb" --pgdata data --username "$user" --pwfile password \
        --auth scram-sha-256 --encoding UTF8 --no-locale --no-sync >/dev/null
    cat >>data/postgresql.conf <<END
listen_addresses = '127.0.0.1'
port = $port
unix_socket_directories = ''
dynamic_shared_memory_type = mmap
ssl = on
ssl_cert_file = '../server.pem'
ssl_key_file = '../server.key'
ssl_ca_file = '../ca.pem'
END
    echo "URL=postgres://$user:$password@127.0.0.1:$port/postgres"
    echo "TLS_URL=postgres://$user:$password@127.0.0.1:$port/postgres?sslmode=verify-full"
}

launch() {
    # After a kill, the lock is held until the last of the old server's children has gone.
    # On TERM alone the server would wait for its clients to leave.
    # shellcheck disable=SC2016
    spawn bash -c 'exec 8>running; flock 8; rm -f data/postmaster.pid
        "$@" & trap "kill -INT $!" TERM; wait; wait' - "${unprivileged[@]}" "$home/bin/postgres" -D data
    await_log "database system is ready to accept connections"
}

admin() {
    PGPASSWORD=$password "$home/bin/psql" --no-psqlrc --tuples-only --no-align --set ON_ERROR_STOP=1 \
        --host 127.0.0.1 --port "$port" --username "$user" --dbname postgres "$@"
}
