package=redis-server=8

install_server() { conda_install "$package"; }

configure() {
    cat >redis.conf <<END
bind 127.0.0.1
port $port
tls-port $((port + 1))
tls-cert-file server.pem
tls-key-file server.key
tls-ca-cert-file ca.pem
tls-auth-clients optional
appendonly yes
appendfsync always
save ""
user default off ~* &* +@all
user $user on >$password ~* &* +@all
END
    urls redis "$port" rediss $((port + 1))
}

launch() {
    spawn "$home/bin/redis-server" "$dir/redis.conf"
    await_log "Ready to accept connections"
}

admin() { REDISCLI_AUTH=$password "$home/bin/redis-cli" -h 127.0.0.1 -p "$port" --user "$user" "$@"; }
