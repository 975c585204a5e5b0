listen: 0.0.0.0:7420
http_listen: 0.0.0.0:7421
# No TLS: the ports are published on loopback, and other containers need the token.
allow_remote: true
drain_timeout: 25s
users:
  admin:
    token: ${TRIGGERD_TOKEN}
    rights:
      - allow: [admin, send, receive]
