package=github.com/nats-io/nats-server/v2@v2.15.3

install_server() { GOBIN=$home/bin go install "$package"; }

configure() {
    cat >nats.conf <<END
listen: "127.0.0.1:$port"
authorization { user: "$user", password: "$password" }
jetstream { store_dir: "$dir/data" }
tls { cert_file: "server.pem", key_file: "server.key" }
allow_non_tls: true
END
    urls nats "$port" tls "$port"
}

launch() {
    spawn "$home/bin/nats-server" --config nats.conf
    await_log "Server is ready"
}
