package=rabbitmq-server=4.2

install_server() { conda_install "$package"; }

configure() {
    cat >rabbitmq.conf <<END
listeners.tcp.default = 127.0.0.1:$port
listeners.ssl.default = 127.0.0.1:$((port + 1))
distribution.listener.interface = 127.0.0.1
ssl_options.cacertfile = $dir/ca.pem
ssl_options.certfile = $dir/server.pem
ssl_options.keyfile = $dir/server.key
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = false
default_user = $user
default_pass = $password
log.console.use_colors = off
END
    echo '[].' >plugins
    urls rabbitmq "$port" rabbitmqs $((port + 1))
    echo "AMQP_URL=amqp://$user:$password@127.0.0.1:$port"
}

erlang_environment() {
    export PATH=$home/bin:$PATH HOME=$dir LC_ALL=C.UTF-8 \
        ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT=$((port + 2)) ERL_CRASH_DUMP=$dir/crash.dump \
        ERL_AFLAGS="+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}" \
        RABBITMQ_NODENAME=triggerd@localhost RABBITMQ_DIST_PORT=$((port + 3)) \
        RABBITMQ_CTL_DIST_PORT_MIN=$((port + 4)) RABBITMQ_CTL_DIST_PORT_MAX=$((port + 9)) \
        RABBITMQ_CONF_ENV_FILE=$dir/rabbitmq-env.conf RABBITMQ_CONFIG_FILE=$dir/rabbitmq.conf \
        RABBITMQ_ADVANCED_CONFIG_FILE=$dir/advanced.config RABBITMQ_ENABLED_PLUGINS_FILE=$dir/plugins \
        RABBITMQ_MNESIA_BASE=$dir/data RABBITMQ_LOG_BASE=$dir RABBITMQ_LOGS=-
}

launch() {
    erlang_environment
    # Left to itself, the server would start an epmd that outlives it.
    spawn epmd
    # With this variable the start script becomes the server, instead of staying as its parent.
    RUNNING_UNDER_SYSTEMD=true spawn "$home/lib/rabbitmq/sbin/rabbitmq-server"
    await_log "Server startup complete"
}

admin() {
    erlang_environment
    "$home/lib/rabbitmq/sbin/rabbitmqctl" "$@"
}
