package=$(cksum <"$here/kafka/pom.xml")

install_server() {
    maven_install
    # Formatting takes a JVM, so it is done once and each server starts from a copy. It opens no port.
    cd "$home" || exit
    port=9092 password=unused properties >format.properties
    java -XX:TieredStopAtLevel=1 -Dorg.slf4j.simpleLogger.defaultLogLevel=warn -cp 'lib/*' kafka.tools.StorageTool \
        format --config format.properties --cluster-id dHJpZ2dlcmQtdGVzdGluZw >/dev/null
    archive_classes
}

properties() {
    local clients="PLAIN://127.0.0.1:$port,TLS://127.0.0.1:$((port + 1))" controller=127.0.0.1:$((port + 2))
    cat "$here/kafka/server.properties" - <<END
listeners=$clients,RELAYED://127.0.0.1:$((port + 3)),CONTROLLER://$controller
advertised.listeners=$clients,RELAYED://127.0.0.1:$((port + 4))
controller.quorum.voters=1@$controller
END
    for listener in plain tls relayed controller; do
        echo "listener.name.$listener.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule" \
            "required username=\"$user\" password=\"$password\" user_$user=\"$password\";"
    done
}

configure() {
    properties >server.properties
    cp -r "$home/data" .
    urls kafka "$port" kafkas $((port + 1))
    echo "RELAYED_PORT=$((port + 3))"
    echo "RELAY_PORT=$((port + 4))"
}

launch() {
    spawn_java kafka.Kafka server.properties
    await_log "Kafka Server started"
}

admin() {
    [[ $* == enable-scram ]] || fail "the only command for kafka is enable-scram"
    java -XX:TieredStopAtLevel=1 -cp "$home/lib/*" "$here/kafka/EnableScram.java" "127.0.0.1:$port" "$user" "$password"
}
