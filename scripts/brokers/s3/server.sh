package=seaweedfs=4

install_server() { conda_install "$package"; }

configure() {
    mkdir -p data
    cat >s3.json <<END
{"identities": [{
  "name": "$user",
  "credentials": [{"accessKey": "$user", "secretKey": "$password"}],
  "actions": ["Admin", "Read", "Write", "List", "Tagging"]
}]}
END
    # No option moves these sockets.
    printf '/tmp/seaweedfs-%s.sock\n' s3-grpc-$((port + 1)) filer-grpc-$((port + 3)) \
        master-grpc-$((port + 5)) volume-grpc-$((port + 7)) >leftovers
    echo "URL=s3://triggerd"
    echo "ENDPOINT=http://127.0.0.1:$port"
    echo "ACCESS_KEY_ID=$user"
    echo "SECRET_ACCESS_KEY=$password"
}

request() {
    curl --silent --fail --max-time 20 --noproxy '*' --output /dev/null --user "$user:$password" \
        --aws-sigv4 aws:amz:us-east-1:s3 --header "x-amz-content-sha256: UNSIGNED-PAYLOAD" \
        "http://127.0.0.1:$port/$1" "${@:2}"
}

bucket_exists() { request triggerd --head || request triggerd --request PUT; }

launch() {
    HOME=$dir spawn "$home/bin/weed" -logtostderr server -dir=data -ip=127.0.0.1 -ip.bind=127.0.0.1 \
        -s3 -s3.config=s3.json -s3.port="$port" -s3.port.grpc=$((port + 1)) -s3.port.iceberg=0 -s3.localSocket=s3.sock \
        -filer -filer.port=$((port + 2)) -filer.port.grpc=$((port + 3)) -filer.localSocket=filer.sock \
        -master.port=$((port + 4)) -master.port.grpc=$((port + 5)) -master.telemetry=false \
        -master.electionTimeout=300ms -master.heartbeatInterval=100ms -master.volumeSizeLimitMB=4096 \
        -volume.port=$((port + 6)) -volume.port.grpc=$((port + 7)) -volume.max=100 -volume.preStopSeconds=0
    await_log "Start Seaweed S3 API Server"
    await bucket_exists
    # The gateway answers before it can store anything, by up to 20 s after a restart.
    await request triggerd/ready --upload-file ca.pem
    await request triggerd/ready --request DELETE
}
