//! Where the server agrees to listen, and who can reach its files.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use super::*;

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_address_beyond_loopback_needs_both_tls_and_authentication() {
    use crate::configuration::complaint;
    let server = Server::unstarted("");
    Authority::generate().equip(server.dir.path(), &server.address);
    let (tls, users) = ("tls: {cert_file: server.pem, key_file: server.key}", "users: {}");
    let optional = MUTUAL_TLS.replace('}', ", client_certificate_optional: true}");
    // The port is taken, so a server that agrees to the address fails to bind, and never listens.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let wide = format!("0.0.0.0:{}", taken.local_addr().unwrap().port());
    let said = |yaml: &str| complaint(&server, &format!("http_listen: {wide}\n{yaml}"));
    for (yaml, lack) in [
        ("", "no TLS or"),
        (users, "no TLS;"),
        (tls, "neither users"),
        (&optional, "neither users"),
    ] {
        assert!(said(yaml).contains(lack), "{yaml}");
    }
    for yaml in [MUTUAL_TLS, &format!("{tls}\n{users}"), "allow_remote: true"] {
        assert!(said(yaml).contains("in use"), "{yaml}");
    }
    assert!(complaint(&server, &format!("probes_listen: {wide}")).contains("in use"));
}

#[tokio::test]
async fn a_data_directory_that_was_opened_to_others_is_closed_again() {
    let mut server = Server::with_config(&crate::forward_rig::config("embedded://", "")).await;
    let inside = ["", "broker", "bodies", "state", "forward-default", "forward-default/broker"];
    let inside = inside.map(|name| server.data_dir().join(name));
    assert_eq!(inside.each_ref().map(mode), [0o700; 6]);
    server.kill();
    // As the kubelet leaves a volume with fsGroup.
    inside.iter().for_each(|dir| fs::set_permissions(dir, Permissions::from_mode(0o2770)).unwrap());
    server.boot().await;
    assert_eq!(inside.each_ref().map(mode), [0o700; 6]);
}

#[tokio::test]
async fn a_unix_socket_is_its_owners_unless_it_is_shared() {
    for (yaml, expected) in [("", 0o600), ("socket_access: group", 0o660)] {
        let mut server = Server::unstarted(yaml);
        let (mut command, socket) = (server.serve_command(), server.dir.path().join("s"));
        command.arg("--listen").arg(format!("unix:{}", socket.display()));
        server.boot_with(command).await;
        assert_eq!(mode(socket), expected);
    }
}
