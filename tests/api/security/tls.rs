//! Handshakes, client certificates and renewal.

use std::{fs, os::unix::fs::symlink, sync::Arc};

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use triggerd::tls::TlsFiles;

use super::*;

async fn answers(server: &Server) -> bool {
    server.offer("q", message("m")).await.is_ok()
}

#[tokio::test]
async fn mutual_tls_takes_only_certificates_of_its_authority() {
    let authority = Authority::generate();
    let server = Server::with_mutual_tls(&authority, "").await;
    assert!(answers(&server).await);
    let foreign = Authority::generate().issue("client", &[]);
    for channel in [
        stock_channel(&server.address),
        tls_channel(&server.address, &authority.pem(), None),
        tls_channel(&server.address, &authority.pem(), Some(&foreign)),
    ] {
        assert!(!answers(&server.through(channel)).await);
    }
    assert_eq!(server.depth("q").await, 1);
    server.create_trigger(trigger("t", &["in"], "s")).await.unwrap();
    assert!(server.log().contains("cn:client"));
}

#[tokio::test]
async fn a_user_is_known_by_any_one_name_of_a_certificate() {
    let user = |name, known_as| {
        format!(
            "  {name}: {{certificates: ['{known_as}'], rights: [{{allow: [send], destinations: [{name}]}}]}}\n"
        )
    };
    let more = user("web", "dns:Web.example") + &user("pod", "uri:spiffe://example/pod");
    let rig = Rig::with_config(&[], &more).await;
    let showing = |common, others: &[&str]| rig.showing(Some(&rig.authority.issue(common, others)));
    showing("x", &["a.example", "web.example"]).offer("web", message("m")).await.unwrap();
    showing("x", &["spiffe://example/pod"]).offer("pod", message("m")).await.unwrap();
    for unclear in [showing("web.example", &[]), showing("client", &["web.example"])] {
        assert_eq!(refusal(unclear.offer("web", message("m")).await).0, Code::Unauthenticated);
    }
}

#[tokio::test]
async fn clients_that_never_finish_their_handshake_hold_up_nobody() {
    let server = Server::with_mutual_tls(&Authority::generate(), "").await;
    let mut silent = Vec::new();
    for _ in 0..50 {
        let mut socket = TcpStream::connect(&server.address).await.unwrap();
        socket.write_all(&[22, 3, 1]).await.unwrap();
        silent.push(socket);
    }
    assert!(answers(&server.through(server.new_channel())).await);
    let waits = |socket: &TcpStream| socket.try_read(&mut [0]).is_err();
    assert!(silent.iter().all(waits));
}

#[tokio::test]
async fn swapped_files_are_taken_up_and_a_bad_pair_keeps_the_old() {
    let yaml =
        "tls: {cert_file: live/server.pem, key_file: live/server.key, client_ca_file: live/ca.pem}";
    let mut server = Server::unstarted(yaml);
    let (dir, address) = (server.dir.path().to_owned(), server.address.clone());
    let publish = |version: &str, authority: &Authority, key: Option<&str>| {
        fs::create_dir(dir.join(version)).unwrap();
        authority.equip(&dir.join(version), &address);
        key.inspect(|key| fs::write(dir.join(version).join("server.key"), key).unwrap());
        symlink(version, dir.join("next")).unwrap();
        fs::rename(dir.join("next"), dir.join("live")).unwrap();
    };
    let (old, new) = (Authority::generate(), Authority::generate());
    publish("1", &old, None);
    server.boot().await;
    let client = |trusts: &Authority, of: &Authority| {
        server.through(tls_channel(&address, &trusts.pem(), Some(&of.issue("c", &[]))))
    };
    let lasting = client(&old, &old);
    assert!(answers(&lasting).await);

    let key = new.issue("other", &[]).key;
    for (version, key, fault) in
        [("2", &key[..], "not the certificate's key"), ("3", &key[..80], "cut short")]
    {
        publish(version, &new, Some(key));
        server.await_log(fault).await;
        assert!(answers(&client(&old, &old)).await);
    }
    publish("4", &new, None);
    server.await_log("reloaded the TLS files").await;
    assert!(answers(&client(&new, &new)).await && answers(&lasting).await);
    assert!(!answers(&client(&new, &old)).await && !answers(&client(&old, &new)).await);
}

#[tokio::test]
async fn http_has_the_same_tls_and_users_and_the_probes_port_has_neither() {
    let (http, probes) = (free_address(), free_address());
    let yaml = format!(
        "  ann: {{token: {TOKEN}, rights: [{{allow: [read], triggers: [t]}}]}}
http_listen: {http}\nprobes_listen: {probes}"
    );
    let rig = Rig::with_config(&[], &yaml).await;
    let file = |name| rig.dir.path().join(name);
    let secure = async |path: &str, token: &str, identity| {
        let config = TlsFiles { ca: Some(file("ca.pem")), identity }.client_config().unwrap();
        let socket = TcpStream::connect(&http).await.unwrap();
        let connecting =
            TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), socket);
        get(connecting.await.unwrap(), path, token).await
    };
    let rpc = "/triggerd.v1.TriggerService/DeleteTrigger";
    for (path, token, status) in [
        ("/healthz", "", 200),
        ("/readyz", "wrong", 200),
        ("/metrics", "", 401),
        ("/metrics", "wrong", 401),
        ("/metrics", TOKEN, 403),
        ("/unlisted", TOKEN, 404),
    ] {
        assert_eq!(secure(path, token, None).await, status, "{path} {token}");
    }
    let admin = Some((file("client.pem"), file("client.key")));
    assert_eq!(secure("/metrics", "", admin).await, 200);
    for (path, status) in
        [("/healthz", 200), ("/readyz", 200), ("/metrics", 200), ("/", 404), (rpc, 404)]
    {
        assert_eq!(get(TcpStream::connect(&probes).await.unwrap(), path, "").await, status);
    }
}
