package=$(cat "$here"/artemis/{pom.xml,Launcher.java} | cksum)

install_server() {
    maven_install
    javac -proc:none -cp "$home/lib/*" -d "$home/launcher" "$here/artemis/Launcher.java"
    # The class archive takes classes from jars only.
    jar --create --file "$home/lib/launcher.jar" -C "$home/launcher" .
    archive_classes
}

configure() {
    local jars=("$home"/lib/*.jar)
    sed "s/@PORT@/$port/; s/@TLS_PORT@/$((port + 1))/" "$here/artemis/broker.xml" >broker.xml
    urls amqp "$port" amqps $((port + 1))
    echo "CORE_URL=tcp://127.0.0.1:$port"
    echo "USER=$user"
    echo "PASSWORD=$password"
    (IFS=: && echo "CLASSPATH=${jars[*]}")
}

launch() {
    # The audit log has a line for every message.
    BROKER_USER=$user BROKER_PASSWORD=$password \
        spawn_java -Dorg.slf4j.simpleLogger.log.org.apache.activemq.audit=off Launcher
    await_log "Artemis is serving"
}
