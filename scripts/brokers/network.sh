# Ports and certificates.

# Linux gives clients the ports from 32768 up, and one could take a restarting server's.
readonly lowest_port=12000 port_blocks=2000

# Prints the first of ten free ports. Blocks go out in turn, so that a stopped server keeps its own.
reserve_ports() (
    exec 9>>"$root/ports"
    flock 9
    read -r block <"$root/ports" || block=$RANDOM
    for _ in $(seq $port_blocks); do
        block=$(((block + 1) % port_blocks))
        first=$((lowest_port + block * 10))
        taken=$(ss -Htan "sport >= :$first and sport <= :$((first + 9))") || fail "ss could not list ports"
        if [[ -z $taken ]]; then
            echo "$block" >"$root/ports"
            echo "$first"
            return
        fi
    done
    fail "no ports are free"
)

certificate() {
    local file=$1 subject=$2
    shift 2
    openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$file.key"
    openssl req -config /dev/null -x509 -days 3650 -key "$file.key" -subj "/CN=$subject" -out "$file.pem" "$@"
}

make_certificates() {
    local leaf=(-CA ca.pem -CAkey ca.key -addext "basicConstraints=critical,CA:FALSE"
        -addext "subjectAltName=IP:127.0.0.1,DNS:localhost")
    certificate ca "triggerd test CA" -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
    certificate server localhost "${leaf[@]}" -addext extendedKeyUsage=serverAuth
    certificate client "$user" "${leaf[@]}" -addext extendedKeyUsage=clientAuth
    # Java reads a key and its certificate from one file.
    cat server.key server.pem >server.both.pem
}

# Prints URL and TLS_URL, given the scheme and port of each.
urls() {
    echo "URL=$1://$user:$password@127.0.0.1:$2"
    echo "TLS_URL=$3://$user:$password@127.0.0.1:$4"
}
